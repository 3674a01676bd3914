//! NetworkPolicies as nftables items.
//!
//! A policy owns its chains and its sets of peers. A pod owns its place in those sets and, on its own node, a chain
//! for each direction in which it is isolated. So a pod that comes or goes changes only a few elements.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use skeg_api::core::ContainerPort;
use skeg_api::networking::{IPBlock, NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort};
use skeg_api::{IntOrString, MapOf, Object, Selector, Text};
use smol_str::{SmolStr, format_smolstr};

use crate::config::Protocol;
use crate::host::DNS_PORT;
use crate::ingress;
use crate::nft::{Base, Field, Holds, Hook, Item, Rule, Tuple, Type, Verdict};
use crate::services::port_number;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    fn name(self) -> &'static str {
        if self == Self::Ingress { "Ingress" } else { "Egress" }
    }

    /// The fields that hold the isolated pod's address, and its peer's.
    fn sides(self) -> (Field, Field) {
        if self == Self::Ingress { (Field::Destination, Field::Source) } else { (Field::Source, Field::Destination) }
    }
}

/// A pod as policies see it.
pub struct Member {
    pub namespace: Text,
    pub namespace_labels: MapOf<Text>,
    pub labels: MapOf<Text>,
    pub address: Ipv4Addr,
    pub ports: Vec<ContainerPort>,
    pub is_local: bool,
}

struct Clause {
    name: SmolStr,
    /// Empty lists allow everything.
    peers: Vec<NetworkPolicyPeer>,
    ports: Vec<NetworkPolicyPort>,
    /// The namespace selector, if any, and the pod selector of each peer that is not a block of addresses.
    selectors: Vec<(Option<Selector>, Selector)>,
}

pub struct Policy {
    uid: Text,
    namespace: Text,
    selector: Selector,
    sections: Vec<(Direction, Vec<Clause>)>,
}

/// The built-in ingress, which policies see as a pod in `kube-system`. It reaches pods from the lowest address of its
/// node's range, which no pod has, so every node can tell it from a host's other programs.
pub struct IngressPeer {
    member: Member,
    pods: Ipv4Net,
    is_sender: Rule,
}

impl IngressPeer {
    pub fn new(pods: Ipv4Net, own_range: Ipv4Net, namespace_labels: MapOf<Text>) -> Self {
        let member = system_pod(ingress::PROGRAM, own_range.network(), namespace_labels);
        Self { member, pods, is_sender: Rule::new().starts_a_part(Field::Source, pods, own_range) }
    }

    fn chains(&self) -> [Item; 2] {
        let rewrite = Rule::new()
            .sent_by_group(ingress::GROUP)
            .within(Field::Destination, self.pods)
            .link_is_not(Field::OutLink, "lo")
            .rewrite_source(self.member.address);
        // Its packets for this node's pods are not forwarded, so they are checked here, once they have that address.
        let checks = check(Direction::Ingress, Rule::new().within(Field::Source, self.member.address));
        [
            Item::base_chain("ingress-address", Base::Nat(Hook::Postrouting, 99), [rewrite]),
            Item::base_chain("from-ingress", Base::Filter(Hook::Postrouting, 110), checks),
        ]
    }

    fn rules(&self, policy: &Policy, clauses: &[Clause]) -> Vec<Rule> {
        let selecting = clauses.iter().filter(|clause| clause.selects(&policy.namespace, &self.member));
        selecting.map(|clause| self.is_sender.clone().verdict(clause.allow())).collect()
    }
}

/// Sends each new connection that `which` matches to the chain of its pod, if that is isolated.
fn check(direction: Direction, which: Rule) -> [Rule; 2] {
    [Rule::new().established().verdict(Verdict::Accept), which.verdict_from(&[direction.sides().0], direction.name())]
}

pub fn standing_rules(ingress: Option<&IngressPeer>) -> Vec<Item> {
    let check = |direction| check(direction, Rule::new());
    // An accept ends only its own base chain, so a packet must pass both. The host may always reach its own pods.
    let chains = [
        Item::base_chain("to-host", Base::Filter(Hook::Input, -2), check(Direction::Egress)),
        Item::base_chain("from-pods", Base::Filter(Hook::Forward, -2), check(Direction::Egress)),
        Item::base_chain("to-pods", Base::Filter(Hook::Forward, -1), check(Direction::Ingress)),
    ];
    Direction::BOTH
        .map(|direction| Item::set(direction.name(), &[Type::Address], Holds::Verdicts))
        .into_iter()
        .chain(chains)
        .chain(ingress.into_iter().flat_map(IngressPeer::chains))
        .collect()
}

fn protocol_of(port: &NetworkPolicyPort) -> Protocol {
    Protocol::from_api(port.protocol().unwrap_or_default())
}

fn numbers(port: &NetworkPolicyPort) -> Option<std::ops::RangeInclusive<u16>> {
    match port.port() {
        None => Some(0..=u16::MAX),
        Some(IntOrString::Int(first)) => Some(port_number(first)?..=port_number(port.end_port().unwrap_or(first))?),
        Some(IntOrString::Str(_)) => None,
    }
}

/// A block's range and its exceptions. An IPv6 block holds no address here.
fn ranges(block: &IPBlock) -> Option<(Ipv4Net, impl Iterator<Item = Ipv4Net>)> {
    Some((block.cidr().parse().ok()?, block.except().iter().filter_map(|range| range.parse().ok())))
}

impl Clause {
    fn new(name: SmolStr, peers: &[NetworkPolicyPeer], ports: &[NetworkPolicyPort]) -> Self {
        let by_label = peers.iter().filter(|peer| peer.ip_block().is_none());
        let selectors = by_label.map(|peer| {
            (peer.namespace_selector().map(Selector::from), peer.pod_selector().map(Selector::from).unwrap_or_default())
        });
        Self { name, peers: peers.into(), ports: ports.into(), selectors: selectors.collect() }
    }

    fn peer_set(&self) -> SmolStr {
        format_smolstr!("{}/peers", self.name)
    }

    fn named_port_set(&self) -> SmolStr {
        format_smolstr!("{}/named-ports", self.name)
    }

    fn selects(&self, home: &str, pod: &Member) -> bool {
        self.selectors.iter().any(|(namespaces, pods)| {
            namespaces.as_ref().map_or(pod.namespace == home, |namespaces| namespaces.matches(&pod.namespace_labels))
                && pods.matches(&pod.labels)
        })
    }

    fn admits(&self, home: &str, pod: &Member) -> bool {
        let mut blocks = self.peers.iter().filter_map(|peer| ranges(peer.ip_block()?));
        self.peers.is_empty()
            || self.selects(home, pod)
            || blocks.any(|(range, mut except)| {
                range.contains(&pod.address) && !except.any(|gap| gap.contains(&pod.address))
            })
    }

    /// The pod's ports that this clause names.
    fn named_ports(&self, pod: &Member) -> Vec<(Protocol, u16)> {
        let is_named = |port: &&ContainerPort| {
            self.ports.iter().any(|wanted| {
                wanted.port() == Some(port.name().into()) && protocol_of(wanted) == Protocol::from_api(port.protocol())
            })
        };
        let numbered =
            |port: &ContainerPort| Some((Protocol::from_api(port.protocol()), port_number(port.container_port())?));
        pod.ports.iter().filter(is_named).filter_map(numbered).collect()
    }

    /// What becomes of a connection with one of its peers.
    fn allow(&self) -> Verdict {
        if self.ports.is_empty() { Verdict::Accept } else { Verdict::Jump(self.name.clone()) }
    }

    /// Adds its sets and chains, and returns the rules that lead to them.
    fn compile(&self, peer_side: Field, items: &mut Vec<Item>) -> Vec<Rule> {
        let by_number = self.ports.iter().filter_map(|port| Some(Rule::new().ports(protocol_of(port), numbers(port)?)));
        let mut ports: Vec<Rule> = by_number.collect();
        if ports.len() < self.ports.len() {
            items.push(Item::set(self.named_port_set(), &[Type::Address, Type::Protocol, Type::Port], Holds::Keys));
            ports.push(Rule::new().in_set(&[Field::Destination, Field::Protocol, Field::Port], &self.named_port_set()));
        }
        if !ports.is_empty() {
            items.push(Item::chain(self.name.clone(), ports.into_iter().map(|rule| rule.verdict(Verdict::Accept))));
        }
        let allow = self.allow();
        let mut rules = Vec::from_iter(self.peers.is_empty().then(|| Rule::new().verdict(allow.clone())));
        if !self.selectors.is_empty() {
            items.push(Item::set(self.peer_set(), &[Type::Address], Holds::Keys));
            rules.push(Rule::new().in_set(&[peer_side], &self.peer_set()).verdict(allow.clone()));
        }
        for (index, (range, except)) in self.peers.iter().filter_map(|peer| ranges(peer.ip_block()?)).enumerate() {
            let chain = format_smolstr!("{}/block/{index}", self.name);
            let gaps = except.map(|gap| Rule::new().within(peer_side, gap).verdict(Verdict::Return));
            items.push(Item::chain(chain.clone(), gaps.chain([Rule::new().verdict(allow.clone())])));
            rules.push(Rule::new().within(peer_side, range).verdict(Verdict::Jump(chain)));
        }
        rules
    }
}

impl Policy {
    pub fn new(policy: &NetworkPolicy) -> Self {
        let spec = policy.spec();
        let section = |direction: Direction| {
            let lists: Vec<_> = match direction {
                Direction::Ingress => spec.ingress().iter().map(|rule| (rule.from(), rule.ports())).collect(),
                Direction::Egress => spec.egress().iter().map(|rule| (rule.to(), rule.ports())).collect(),
            };
            let clause = |(index, (peers, ports))| {
                Clause::new(format_smolstr!("policy-{}/{}/{index}", policy.uid(), direction.name()), peers, ports)
            };
            (direction, lists.into_iter().enumerate().map(clause).collect())
        };
        let directions = Direction::BOTH.into_iter().filter(|direction| spec.policy_types().contains(direction.name()));
        let (uid, namespace) = (policy.uid().into(), policy.namespace().into());
        Self { uid, namespace, selector: spec.pod_selector().into(), sections: directions.map(section).collect() }
    }

    fn chain(&self, direction: Direction) -> SmolStr {
        format_smolstr!("policy-{}/{}", self.uid, direction.name())
    }

    pub fn items(&self) -> Vec<Item> {
        let mut items = Vec::new();
        for (direction, clauses) in &self.sections {
            let rules: Vec<Rule> =
                clauses.iter().flat_map(|clause| clause.compile(direction.sides().1, &mut items)).collect();
            items.push(Item::chain(self.chain(*direction), rules));
        }
        items
    }
}

fn system_pod(app: &str, address: Ipv4Addr, namespace_labels: MapOf<Text>) -> Member {
    let labels = [("k8s-app", app)].into_iter().collect();
    Member { namespace: "kube-system".into(), namespace_labels, labels, address, ports: Vec::new(), is_local: false }
}

/// The node's DNS server is no pod, but policies are written for one: `k8s-app: kube-dns` in `kube-system`.
pub fn dns_server(address: Ipv4Addr, namespace_labels: MapOf<Text>) -> Member {
    let port = |name, protocol| ContainerPort::new().with_name(name).with_protocol(protocol).with_container_port(53);
    Member {
        ports: vec![port("dns", "UDP"), port("dns-tcp", "TCP")],
        ..system_pod("kube-dns", address, namespace_labels)
    }
}

fn dns_rules(policy: &Policy, clauses: &[Clause], dns: &Member) -> impl Iterator<Item = Rule> {
    let allows = move |&protocol: &Protocol| {
        let covers = |port| protocol_of(port) == protocol && numbers(port).is_some_and(|numbers| numbers.contains(&53));
        clauses.iter().filter(|clause| clause.admits(&policy.namespace, dns)).any(|clause| {
            clause.ports.is_empty()
                || clause.ports.iter().any(covers)
                || clause.named_ports(dns).contains(&(protocol, 53))
        })
    };
    [Protocol::Udp, Protocol::Tcp].into_iter().filter(allows).map(|protocol| {
        Rule::new()
            .within(Field::Destination, dns.address)
            .ports(protocol, DNS_PORT..=DNS_PORT)
            .verdict(Verdict::Accept)
    })
}

pub fn pod_items<'a>(
    pod: &Member,
    policies: impl Iterator<Item = &'a Policy>,
    dns: &Member,
    ingress: Option<&IngressPeer>,
) -> Vec<Item> {
    let (mut items, mut checks) = (Vec::new(), [Vec::new(), Vec::new()]);
    let address = Tuple::of(pod.address);
    for policy in policies {
        let is_subject = pod.is_local && pod.namespace == policy.namespace && policy.selector.matches(&pod.labels);
        for (direction, clauses) in &policy.sections {
            for clause in clauses {
                if clause.selects(&policy.namespace, pod) {
                    items.push(Item::member(clause.peer_set(), address));
                }
                if if *direction == Direction::Ingress { is_subject } else { clause.admits(&policy.namespace, pod) } {
                    let ports = clause.named_ports(pod).into_iter();
                    items.extend(
                        ports.map(|(protocol, port)| {
                            Item::member(clause.named_port_set(), address.port(protocol, port))
                        }),
                    );
                }
            }
            if is_subject {
                let checks = &mut checks[*direction as usize];
                checks.push(Rule::new().verdict(Verdict::Jump(policy.chain(*direction))));
                match direction {
                    Direction::Ingress => checks.extend(ingress.iter().flat_map(|peer| peer.rules(policy, clauses))),
                    Direction::Egress => checks.extend(dns_rules(policy, clauses, dns)),
                }
            }
        }
    }
    for (direction, checks) in Direction::BOTH.into_iter().zip(checks).filter(|(_, checks)| !checks.is_empty()) {
        let chain = format_smolstr!("pod-{}/{}", pod.address, direction.name());
        items.push(Item::chain(chain.clone(), checks.into_iter().chain([Rule::new().verdict(Verdict::Drop)])));
        items.push(Item::verdict(direction.name(), address, Verdict::Goto(chain)));
    }
    items
}
