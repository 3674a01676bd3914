//! The records that the Kubernetes DNS specification gives a Service.

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};
use skeg_api::Object;
use skeg_api::core::Service;
use skeg_api::discovery::EndpointSlice;

use crate::CLUSTER_DOMAIN;
use crate::services::{address_of, is_ready, port_number};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Record {
    Address(Ipv4Addr),
    Alias(String),
    Pointer(String),
    Service(u16, String),
    Text(String),
}

/// Records with their names, which are in lower case and have no final dot.
pub type Records = Vec<(String, Record)>;

fn pointer(address: Ipv4Addr, target: &str) -> (String, Record) {
    let [a, b, c, d] = address.octets();
    (format!("{d}.{c}.{b}.{a}.in-addr.arpa"), Record::Pointer(target.into()))
}

fn service_record(
    service: &str,
    (name, protocol, number): (&str, &str, i64),
    target: &str,
) -> Option<(String, Record)> {
    let record = Record::Service(port_number(number).filter(|_| !name.is_empty())?, target.into());
    Some((format!("_{name}._{}.{service}", protocol.to_lowercase()), record))
}

pub fn of_service(service: &Service, slices: &[EndpointSlice]) -> Records {
    let spec = service.spec();
    let name = format!("{}.{}.svc.{CLUSTER_DOMAIN}", service.name(), service.namespace());
    if spec.r#type() == "ExternalName" {
        return vec![(name, Record::Alias(spec.external_name().trim_end_matches('.').into()))];
    }
    let mut records = Records::new();
    let cluster_ip = spec.cluster_ip().parse().ok();
    if let Some(address) = cluster_ip {
        records.extend([(name.clone(), Record::Address(address)), pointer(address, &name)]);
        let ports = spec.ports().iter().map(|port| (port.name(), port.protocol(), port.port()));
        records.extend(ports.filter_map(|port| service_record(&name, port, &name)));
    }
    for slice in slices {
        for endpoint in slice.endpoints().iter().filter(|endpoint| is_ready(endpoint)) {
            let Some(address) = address_of(endpoint) else { continue };
            let host = match endpoint.hostname() {
                Some(hostname) => format!("{hostname}.{name}"),
                None if cluster_ip.is_none() => format!("{}.{name}", address.to_string().replace('.', "-")),
                None => continue,
            };
            records.extend([(host.clone(), Record::Address(address)), pointer(address, &host)]);
            if cluster_ip.is_none() {
                records.push((name.clone(), Record::Address(address)));
                let ports =
                    slice.ports().iter().filter_map(|port| Some((port.name()?, port.protocol()?, port.port()?)));
                records.extend(ports.filter_map(|port| service_record(&name, port, &host)));
            }
        }
    }
    // Clients such as Cassandra and Prometheus ask for SRV at the Service's own name.
    let all_ports = records.iter().filter(|(_, record)| matches!(record, Record::Service(..)));
    let all_ports: Records = all_ports.map(|(_, record)| (name.clone(), record.clone())).collect();
    records.extend(all_ports);
    records.sort();
    records.dedup();
    records
}
