//! Rules as the kernel's expressions. The numbers are those of `linux/netfilter/nf_tables.h`.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::time::Duration;

use ipnet::Ipv4Net;

use super::Verdict;
use super::wire::write_verdict;
use crate::Protocol;
use crate::kernel::netlink::Writer;

const VERDICT_REGISTER: u32 = 0;
/// The first of the four-byte registers. A concatenation fills the ones after it.
const REGISTER: u32 = 8;
const EQUAL: u32 = 0;
const UNEQUAL: u32 = 1;
const AT_MOST: u32 = 3;
const AT_LEAST: u32 = 5;
const META_MARK: u32 = 3;
/// The packet mark that asks for masquerading; kube-proxy uses the same bit.
const MASQUERADE_MARK: u32 = 0x4000;

/// Something that a rule reads from a packet.
#[derive(Clone, Copy, Debug)]
pub enum Field {
    Source,
    Destination,
    Protocol,
    Port,
    InLink,
    OutLink,
    /// A random number below this one.
    Random(u32),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rule(pub(super) Writer);

impl Rule {
    pub fn new() -> Self {
        Self::default()
    }

    fn then(mut self, name: &str, fill: impl FnOnce(&mut Writer) -> &mut Writer) -> Self {
        self.0.nest(1, |w| w.text(1, name).nest(2, fill));
        self
    }

    fn meta(self, register: u32, key: u32) -> Self {
        self.then("meta", |w| w.big32(1, register).big32(2, key))
    }

    fn payload(self, register: u32, header: u32, offset: u32, length: u32) -> Self {
        self.then("payload", |w| w.big32(1, register).big32(2, header).big32(3, offset).big32(4, length))
    }

    fn load(self, fields: &[Field]) -> Self {
        fields.iter().zip(REGISTER..).fold(self, |rule, (field, register)| match *field {
            Field::Source => rule.payload(register, 1, 12, 4),
            Field::Destination => rule.payload(register, 1, 16, 4),
            Field::Port => rule.payload(register, 2, 2, 2),
            Field::Protocol => rule.meta(register, 16),
            Field::InLink => rule.meta(register, 6),
            Field::OutLink => rule.meta(register, 7),
            Field::Random(below) => rule.then("numgen", |w| w.big32(1, register).big32(2, below).big32(3, 1)),
        })
    }

    fn constant(self, register: u32, value: &[u8]) -> Self {
        self.then("immediate", |w| w.big32(1, register).nest(2, |w| w.bytes(1, value)))
    }

    fn compare(self, operator: u32, value: &[u8]) -> Self {
        self.then("cmp", |w| w.big32(1, REGISTER).big32(2, operator).nest(3, |w| w.bytes(1, value)))
    }

    fn mask_and_flip(self, mask: [u8; 4], flip: [u8; 4]) -> Self {
        self.then("bitwise", |w| {
            w.big32(1, REGISTER).big32(2, REGISTER).big32(3, 4);
            w.nest(4, |w| w.bytes(1, &mask)).nest(5, |w| w.bytes(1, &flip))
        })
    }

    fn has_any_bit(self, bits: u32) -> Self {
        self.mask_and_flip(bits.to_ne_bytes(), [0; 4]).compare(UNEQUAL, &[0; 4])
    }

    fn masked(self, field: Field, mask: Ipv4Addr) -> Self {
        self.load(&[field]).mask_and_flip(mask.octets(), [0; 4])
    }

    fn range(self, field: Field, range: Ipv4Net, operator: u32) -> Self {
        self.masked(field, range.netmask()).compare(operator, &range.network().octets())
    }

    /// The address is the lowest of some part of `whole` that is as large as `part`.
    pub fn starts_a_part(self, field: Field, whole: Ipv4Net, part: Ipv4Net) -> Self {
        self.masked(field, whole.netmask() | part.hostmask()).compare(EQUAL, &whole.network().octets())
    }

    /// A process of this host, in this group, opened the socket.
    pub fn sent_by_group(self, group: u32) -> Self {
        const SOCKET_GROUP: u32 = 11;
        self.meta(REGISTER, SOCKET_GROUP).compare(EQUAL, &group.to_ne_bytes())
    }

    pub fn within(self, field: Field, range: impl Into<Ipv4Net>) -> Self {
        self.range(field, range.into(), EQUAL)
    }

    pub fn outside(self, field: Field, range: impl Into<Ipv4Net>) -> Self {
        self.range(field, range.into(), UNEQUAL)
    }

    pub fn link_starts_with(self, field: Field, prefix: &str) -> Self {
        self.load(&[field]).compare(EQUAL, prefix.as_bytes())
    }

    pub fn link_is_not(self, field: Field, name: &str) -> Self {
        self.load(&[field]).compare(UNEQUAL, format!("{name:\0<16}").as_bytes())
    }

    /// Needed only in another program's table that sees IPv6 too.
    pub fn ipv4(self) -> Self {
        const FAMILY: u32 = 15;
        self.meta(REGISTER, FAMILY).compare(EQUAL, &[super::wire::FAMILY_IPV4])
    }

    pub fn protocol(self, protocol: Protocol) -> Self {
        self.load(&[Field::Protocol]).compare(EQUAL, &[protocol as u8])
    }

    pub fn ports(self, protocol: Protocol, ports: RangeInclusive<u16>) -> Self {
        let rule = self.protocol(protocol).load(&[Field::Port]);
        match ports.into_inner() {
            (first, last) if first == last => rule.compare(EQUAL, &first.to_be_bytes()),
            (first, last) => rule.compare(AT_LEAST, &first.to_be_bytes()).compare(AT_MOST, &last.to_be_bytes()),
        }
    }

    pub fn one_time_in(self, times: u32) -> Self {
        if times == 1 { self } else { self.load(&[Field::Random(times)]).compare(EQUAL, &[0; 4]) }
    }

    fn look_up_route(self, result: u32, flags: u32) -> Self {
        self.then("fib", |w| w.big32(1, REGISTER).big32(2, result).big32(3, flags))
    }

    /// The source or the destination is one of this host's addresses.
    pub fn local(self, field: Field) -> Self {
        const ADDRESS_TYPE: u32 = 3;
        const LOCAL: u32 = 2;
        let side = if matches!(field, Field::Source) { 1 } else { 2 };
        self.look_up_route(ADDRESS_TYPE, side).compare(EQUAL, &LOCAL.to_ne_bytes())
    }

    /// No route leads back to the source by the link that the packet came in on.
    pub fn has_forged_source(self) -> Self {
        const OUT_LINK: u32 = 1;
        const BY_SOURCE_AND_IN_LINK: u32 = 1 | 8;
        self.look_up_route(OUT_LINK, BY_SOURCE_AND_IN_LINK).compare(EQUAL, &[0; 4])
    }

    fn connection(self, key: u32) -> Self {
        self.then("ct", |w| w.big32(1, REGISTER).big32(2, key))
    }

    pub fn established(self) -> Self {
        const ESTABLISHED_OR_RELATED: u32 = 2 | 4;
        self.connection(0).has_any_bit(ESTABLISHED_OR_RELATED)
    }

    pub fn was_redirected(self) -> Self {
        const DESTINATION_NAT: u32 = 0x20;
        self.connection(2).has_any_bit(DESTINATION_NAT)
    }

    pub fn in_set(self, key: &[Field], set: &str) -> Self {
        self.load(key).then("lookup", |w| w.text(1, set).big32(2, REGISTER))
    }

    fn map(self, key: &[Field], map: &str, register: u32) -> Self {
        self.load(key).then("lookup", |w| w.text(1, map).big32(2, REGISTER).big32(3, register))
    }

    pub fn verdict_from(self, key: &[Field], map: &str) -> Self {
        self.map(key, map, VERDICT_REGISTER)
    }

    pub fn verdict(self, verdict: Verdict) -> Self {
        self.then("immediate", |w| w.big32(1, VERDICT_REGISTER).nest(2, |w| write_verdict(w, &verdict)))
    }

    pub fn remember_source(self, set: &str, time: Duration) -> Self {
        const UPDATE: u32 = 1;
        let milliseconds = (time.as_millis() as u64).to_be_bytes();
        self.load(&[Field::Source])
            .then("dynset", |w| w.text(1, set).big32(3, UPDATE).big32(4, REGISTER).bytes(6, &milliseconds))
    }

    fn redirect_to_registers(self) -> Self {
        self.then("nat", |w| w.big32(1, 1).big32(2, 2).big32(3, REGISTER).big32(5, REGISTER + 1))
    }

    pub fn redirect(self, to: SocketAddrV4) -> Self {
        self.constant(REGISTER, &to.ip().octets())
            .constant(REGISTER + 1, &to.port().to_be_bytes())
            .redirect_to_registers()
    }

    pub fn redirect_from(self, key: &[Field], map: &str) -> Self {
        self.map(key, map, REGISTER).redirect_to_registers()
    }

    fn set_mark_bit(self, value: u32) -> Self {
        self.meta(REGISTER, META_MARK)
            .mask_and_flip((!MASQUERADE_MARK).to_ne_bytes(), value.to_ne_bytes())
            .then("meta", |w| w.big32(2, META_MARK).big32(3, REGISTER))
    }

    pub fn mark_for_masquerade(self) -> Self {
        self.set_mark_bit(MASQUERADE_MARK)
    }

    /// Matches a marked packet and clears the mark, which a tunnel's outer packet would inherit.
    pub fn take_masquerade_mark(self) -> Self {
        self.meta(REGISTER, META_MARK).has_any_bit(MASQUERADE_MARK).set_mark_bit(0)
    }

    pub fn rewrite_source(self, to: Ipv4Addr) -> Self {
        self.constant(REGISTER, &to.octets()).then("nat", |w| w.big32(1, 0).big32(2, 2).big32(3, REGISTER))
    }

    pub fn masquerade(self) -> Self {
        // Random ports keep two new flows from racing for the same one.
        const FULLY_RANDOM: u32 = 0x10;
        self.then("masq", |w| w.big32(1, FULLY_RANDOM))
    }

    /// Rules that refuse any packet. TCP gets a reset, because the kernel limits the rate of ICMP errors.
    pub fn refusals() -> [Self; 2] {
        const PORT_UNREACHABLE: u8 = 3;
        [
            Self::new().protocol(Protocol::Tcp).then("reject", |w| w.big32(1, 1)),
            Self::new().then("reject", |w| w.big32(1, 0).bytes(2, &[PORT_UNREACHABLE])),
        ]
    }
}
