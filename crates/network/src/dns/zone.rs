//! Answers about the cluster's own names.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;

use simple_dns::rdata::{self, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use super::records::{Record, Records};
use crate::CLUSTER_DOMAIN;
use crate::config::Ranges;
use crate::helper::Model;

/// Short, since the answer is a few microseconds away.
const TTL: u32 = 5;
const LONGEST_ALIAS_CHAIN: usize = 8;

#[derive(Default)]
pub struct Zone {
    by_service: HashMap<String, Records>,
    /// How many Services give each record: several may point back from one pod's address.
    by_name: HashMap<String, BTreeMap<Record, u32>>,
}

impl Model for Zone {
    type Entry = Records;

    fn set(&mut self, service: String, records: Option<Records>) {
        for (name, record) in self.by_service.remove(&service).unwrap_or_default() {
            let Some(known) = self.by_name.get_mut(&name) else { continue };
            if let Some(count @ 2..) = known.remove(&record) {
                known.insert(record, count - 1);
            }
            if known.is_empty() {
                self.by_name.remove(&name);
            }
        }
        for (name, record) in records.iter().flatten() {
            *self.by_name.entry(name.clone()).or_default().entry(record.clone()).or_default() += 1;
        }
        self.by_service.extend(records.map(|records| (service, records)));
    }
}

pub enum Outcome {
    Answered,
    /// The question is not about the cluster.
    Foreign,
    /// The answer so far is an alias for this name outside the cluster.
    Continues(String),
}

/// Whether no one but the cluster could know the name.
pub fn is_ours(name: &str, ranges: Ranges) -> bool {
    let reversed = name.strip_suffix(".in-addr.arpa").and_then(|address| address.parse::<Ipv4Addr>().ok());
    match reversed.map(|address| Ipv4Addr::from_bits(address.to_bits().swap_bytes())) {
        Some(address) => ranges.pods.contains(&address) || ranges.services.contains(&address),
        None => name.strip_suffix(CLUSTER_DOMAIN).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
    }
}

fn owned(name: &str) -> Name<'static> {
    Name::new_unchecked(name).into_owned()
}

fn resource(name: Name<'static>, record: &Record) -> ResourceRecord<'static> {
    let data = match record {
        Record::Address(address) => RData::A((*address).into()),
        Record::Alias(target) => RData::CNAME(owned(target).into()),
        Record::Pointer(target) => RData::PTR(owned(target).into()),
        Record::Service(port, host) => {
            RData::SRV(rdata::SRV { priority: 0, weight: 100, port: *port, target: owned(host) })
        }
        Record::Text(text) => RData::TXT(rdata::TXT::new().with_string(text).unwrap_or_default().into_owned()),
    };
    ResourceRecord::new(name, CLASS::IN, TTL, data)
}

fn start_of_authority() -> ResourceRecord<'static> {
    let [mname, rname] = ["ns.dns", "hostmaster"].map(|host| owned(&format!("{host}.{CLUSTER_DOMAIN}")));
    let soa = rdata::SOA { mname, rname, serial: 1, refresh: 7200, retry: 1800, expire: 86400, minimum: TTL };
    ResourceRecord::new(owned(CLUSTER_DOMAIN), CLASS::IN, TTL, RData::SOA(soa))
}

impl Zone {
    /// `None` if there is no such name.
    fn find(&self, name: &str) -> Option<Vec<Record>> {
        if let Some(records) = self.by_name.get(name) {
            return Some(records.keys().cloned().collect());
        }
        match name.strip_suffix(CLUSTER_DOMAIN)?.split('.').collect::<Vec<_>>()[..] {
            [""] | ["svc" | "pod", ""] => Some(Vec::new()),
            ["dns-version", ""] => Some(vec![Record::Text("1.1.0".into())]),
            [address, _, "pod", ""] => Some(vec![Record::Address(address.replace('-', ".").parse().ok()?)]),
            _ => None,
        }
    }

    /// Fills in the reply to a question about `name`, which is in lower case.
    pub fn answer(&self, name: &str, wanted: QTYPE, ranges: Ranges, reply: &mut Packet<'_>) -> Outcome {
        let mut name = name.to_owned();
        let mut spelling =
            reply.questions.first().map_or_else(|| owned(&name), |asked| asked.qname.clone().into_owned());
        for _ in 0..LONGEST_ALIAS_CHAIN {
            let found = self.find(&name);
            if found.is_none() && !is_ours(&name, ranges) {
                return if reply.answers.is_empty() { Outcome::Foreign } else { Outcome::Continues(name) };
            }
            reply.set_flags(PacketFlag::AUTHORITATIVE_ANSWER);
            if let Some([alias @ Record::Alias(target)]) = found.as_deref()
                && !matches!(wanted, QTYPE::TYPE(TYPE::CNAME) | QTYPE::ANY)
            {
                reply.answers.push(resource(std::mem::replace(&mut spelling, owned(target)), alias));
                name = target.to_lowercase();
                continue;
            }
            if found.is_none() {
                *reply.rcode_mut() = RCODE::NameError;
            }
            self.add_answers(found.unwrap_or_default(), &spelling, wanted, reply);
            if name == CLUSTER_DOMAIN && wanted == QTYPE::TYPE(TYPE::SOA) {
                reply.answers.push(start_of_authority());
            }
            if reply.answers.is_empty() && name.ends_with(CLUSTER_DOMAIN) {
                reply.name_servers.push(start_of_authority());
            }
            return Outcome::Answered;
        }
        *reply.rcode_mut() = RCODE::ServerFailure;
        Outcome::Answered
    }

    fn add_answers(&self, mut records: Vec<Record>, name: &Name<'static>, wanted: QTYPE, reply: &mut Packet<'_>) {
        // Most clients take the first address, so this spreads them over a headless Service.
        fastrand::shuffle(&mut records);
        for record in records {
            let answer = resource(name.clone(), &record);
            if !answer.match_qtype(wanted) {
                continue;
            }
            reply.answers.push(answer);
            if let Record::Service(_, host) = &record {
                let addresses =
                    self.find(host).into_iter().flatten().filter(|record| matches!(record, Record::Address(_)));
                reply.additional_records.extend(addresses.map(|address| resource(owned(host), &address)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use super::super::records::of_service;
    use super::*;

    fn zone() -> Zone {
        let slice = value!({
            "ports": [{"name": "sql", "port": 5432, "protocol": "TCP"}],
            "endpoints": [
                {"addresses": ["10.244.0.2"], "hostname": "db-0"},
                {"addresses": ["10.244.0.3"]},
                {"addresses": ["10.244.0.4"], "conditions": {"ready": false}},
            ],
        });
        let specs = [
            ("web", value!({"clusterIP": "10.96.0.7", "ports": [{"name": "http", "port": 80, "protocol": "TCP"}]})),
            ("db", value!({"clusterIP": "None"})),
            ("inner", value!({"type": "ExternalName", "externalName": "web.shop.svc.cluster.local."})),
            ("outer", value!({"type": "ExternalName", "externalName": "example.com"})),
            ("loop", value!({"type": "ExternalName", "externalName": "loop.shop.svc.cluster.local"})),
        ];
        let mut zone = Zone::default();
        for (name, spec) in specs {
            let service = value!({"metadata": {"name": name, "namespace": "shop"}, "spec": spec}).into();
            zone.set(name.into(), Some(of_service(&service, &[slice.clone().into()])));
        }
        zone
    }

    fn ask(zone: &Zone, name: &str, wanted: TYPE) -> String {
        let ranges = Ranges { pods: "10.244.0.0/16".parse().unwrap(), services: "10.96.0.0/16".parse().unwrap() };
        let mut reply = Packet::new_reply(1);
        let outcome = zone.answer(&name.replace('@', "shop.svc.cluster.local"), wanted.into(), ranges, &mut reply);
        let show = |answer: &ResourceRecord| match &answer.rdata {
            RData::A(a) => Ipv4Addr::from(a.address).to_string(),
            RData::SRV(srv) => format!("{}:{}", srv.target, srv.port),
            RData::CNAME(rdata::CNAME(name)) | RData::PTR(rdata::PTR(name)) => name.to_string(),
            other => format!("{:?}", other.type_code()),
        };
        let mut parts: Vec<String> = reply.answers.iter().map(show).collect();
        parts.sort();
        parts.dedup();
        parts.push(match outcome {
            Outcome::Answered => format!("{:?}", reply.rcode()),
            Outcome::Foreign => "foreign".into(),
            Outcome::Continues(name) => format!("ask for {name}"),
        });
        parts.join(" ").replace("shop.svc.cluster.local", "@")
    }

    #[test]
    fn answers_as_the_specification_says() {
        let zone = zone();
        for (name, wanted, answer) in [
            ("web.@", TYPE::A, "10.96.0.7 NoError"),
            ("web.@", TYPE::AAAA, "NoError"),
            ("_http._tcp.web.@", TYPE::SRV, "web.@:80 NoError"),
            ("7.0.96.10.in-addr.arpa", TYPE::PTR, "web.@ NoError"),
            ("db.@", TYPE::A, "10.244.0.2 10.244.0.3 NoError"),
            ("db-0.db.@", TYPE::A, "10.244.0.2 NoError"),
            ("_sql._tcp.db.@", TYPE::SRV, "10-244-0-3.db.@:5432 db-0.db.@:5432 NoError"),
            ("1-2-3-4.shop.pod.cluster.local", TYPE::A, "1.2.3.4 NoError"),
            ("dns-version.cluster.local", TYPE::TXT, "TXT NoError"),
            ("inner.@", TYPE::A, "10.96.0.7 web.@ NoError"),
            ("outer.@", TYPE::A, "example.com ask for example.com"),
            ("outer.@", TYPE::CNAME, "example.com NoError"),
            ("loop.@", TYPE::A, "loop.@ ServerFailure"),
            ("none.@", TYPE::A, "NameError"),
            ("4.0.244.10.in-addr.arpa", TYPE::PTR, "NameError"),
            ("mycluster.local", TYPE::A, "foreign"),
        ] {
            assert_eq!(ask(&zone, name, wanted), answer, "{name}");
        }
    }

    #[test]
    fn removing_a_service_removes_only_its_records() {
        let mut zone = zone();
        zone.set("db".into(), None);
        assert_eq!(ask(&zone, "db.@", TYPE::A), "NameError");
        assert_eq!(ask(&zone, "2.0.244.10.in-addr.arpa", TYPE::PTR), "db-0.web.@ NoError");
    }
}
