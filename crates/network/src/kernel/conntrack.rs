//! A UDP flow keeps its first destination for as long as packets come, so stale ones must be forgotten.

use std::io;
use std::net::SocketAddrV4;

use super::netlink::{Attributes, DUMP, Socket, Writer, unless_gone};
use crate::Protocol;

const GET: u16 = 0x101;
const DELETE: u16 = 0x102;
const HEADER: [u8; 4] = [2, 0, 0, 0];
const ORIGINAL: u16 = 1;
const REPLY: u16 = 2;
const ZONE: u16 = 18;
const ADDRESSES: u16 = 1;
const PORTS: u16 = 2;

pub struct UdpFlow {
    /// Where the client sends its packets.
    pub asked: SocketAddrV4,
    /// Where they arrive.
    pub reached: SocketAddrV4,
}

fn end(tuple: Attributes, address_kind: u16, port_kind: u16) -> Option<SocketAddrV4> {
    let address = tuple.nested(ADDRESSES)?.array::<4>(address_kind)?;
    Some(SocketAddrV4::new(address.into(), u16::from_be_bytes(tuple.nested(PORTS)?.array(port_kind)?)))
}

pub fn forget_udp_flows(is_stale: impl Fn(UdpFlow) -> bool) -> io::Result<()> {
    let mut socket = Socket::netfilter()?;
    let deletions = socket.query(Writer::default().message(GET, DUMP, &HEADER, |_| {}), |payload| {
        let flow = Attributes::after(HEADER.len(), payload);
        let (original, reply) = (flow.nested(ORIGINAL)?, flow.nested(REPLY)?);
        let is_udp = original.nested(PORTS)?.array(1)? == [Protocol::Udp as u8];
        (is_udp && is_stale(UdpFlow { asked: end(original, 2, 3)?, reached: end(reply, 1, 2)? })).then(|| {
            let mut deletion = Writer::default();
            deletion.message(DELETE, 0, &HEADER, |w| {
                w.nest(ORIGINAL, |w| w.raw(original.0));
                flow.get(ZONE).map(|zone| w.bytes(ZONE, zone));
            });
            deletion
        })
    })?;
    deletions.iter().try_for_each(|deletion| unless_gone(socket.execute(deletion)))
}
