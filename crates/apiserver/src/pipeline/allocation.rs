//! Cluster IPs and node ports. The Services are the only record of what is taken, so nothing can leak.

use std::{any::Any, net::IpAddr, ops::Range, sync::Arc};

use foldhash::HashSet;
use parking_lot::Mutex;
use skeg_api::{ApiError, ApiResult, Text, Value, value};
use skeg_kinds::{Fault, FieldError};

use super::Call;
use crate::{cache::Index, server::Core};

const NODE_PORTS: Range<u128> = 30000..32768;

/// What writes in flight have chosen.
#[derive(Default)]
pub struct Reservations(Arc<Mutex<HashSet<Text>>>);

pub type Held = Option<Box<dyn Any + Send>>;

struct Allocator<'a> {
    core: &'a Core,
    call: &'a Call,
    /// What the Service has already.
    owned: Vec<Text>,
    reserved: Reserved,
}

/// All reservations, those of one write, and the revision at which that write began to choose.
pub struct Reserved(Arc<Mutex<HashSet<Text>>>, Vec<Text>, u64);

impl Reserved {
    /// `None` if the write takes nothing new.
    pub fn chosen_at(&self) -> Option<u64> {
        (!self.1.is_empty()).then_some(self.2)
    }
}

impl Drop for Reserved {
    fn drop(&mut self) {
        let mut all = self.0.lock();
        self.1.iter().for_each(|term| {
            all.remove(term);
        });
    }
}

impl Core {
    pub(super) fn allocate(&self, call: &Call, old: &Value, new: &mut Value) -> ApiResult<Held> {
        let reserved = Reserved(self.reservations.0.clone(), Vec::new(), self.cache.revision());
        let mut allocator = Allocator { core: self, call, owned: Index::Allocations.terms(old), reserved };
        let name = new["metadata"]["name"].text();
        let invalid = |field: String, value: &Value, why: String| {
            skeg_kinds::invalid("", "Service", &name, &[FieldError::new(Fault::Invalid, field, value, why)])
        };
        let spec = &mut new["spec"];

        match spec["clusterIP"].as_str() {
            _ if spec["type"] == "ExternalName" || spec["clusterIP"] == "None" => {}
            Some(wanted) => allocator
                .claim_address(wanted)
                .map_err(|why| invalid("spec.clusterIPs".into(), &spec["clusterIPs"], why))?,
            None => {
                let range = self.service_range;
                let address =
                    allocator.pick(2..range.size() - 1, 16, |offset| range.nth(offset).to_string(), "cluster IP")?;
                spec.map_mut().extend([("clusterIPs", value!([address])), ("clusterIP", address.into())]);
            }
        }

        let wants_ports = spec["type"] == "NodePort" || spec["allocateLoadBalancerNodePorts"].is_true();
        let ports = spec["ports"].clone();
        for (index, port) in ports.items().iter().enumerate().filter(|(_, port)| port["nodePort"].is_set()) {
            allocator
                .claim_port(&port["nodePort"])
                .map_err(|why| invalid(format!("spec.ports[{index}].nodePort"), &port["nodePort"], why))?;
        }
        for (index, port) in
            ports.items().iter().enumerate().filter(|(_, port)| wants_ports && port["nodePort"].is_null())
        {
            // One number serves a port's TCP and UDP alike.
            let twin =
                spec["ports"].items().iter().find(|other| other["port"] == port["port"] && other["nodePort"].is_set());
            let number = twin.map_or_else(|| allocator.pick_port(), |twin| Ok(twin["nodePort"].clone()))?;
            spec["ports"].items_mut()[index].set("nodePort", number);
        }
        if spec["type"] == "LoadBalancer" && spec["externalTrafficPolicy"] == "Local" {
            match spec.get("healthCheckNodePort") {
                Some(wanted) => allocator
                    .claim_port(wanted)
                    .map_err(|why| invalid("spec.healthCheckNodePort".into(), wanted, why))?,
                None => spec.set("healthCheckNodePort", allocator.pick_port()?),
            }
        }
        Ok(Some(Box::new(allocator.reserved)))
    }
}

impl Allocator<'_> {
    /// Reserves first and looks second: a reservation ends only once the cache shows its Service.
    fn take(&mut self, term: &str) -> bool {
        if !self.reserved.0.lock().insert(term.into()) {
            return false;
        }
        let is_free = self.call.resource.collection.by_term(term).is_empty();
        if is_free {
            self.reserved.1.push(term.into());
        } else {
            self.reserved.0.lock().remove(term);
        }
        is_free
    }

    fn claim(&mut self, term: &str) -> bool {
        self.owned.iter().chain(&self.reserved.1).any(|own| own == term) || self.take(term)
    }

    fn claim_address(&mut self, wanted: &str) -> Result<(), String> {
        let range = self.core.service_range;
        let is_usable = |address: IpAddr| {
            range.contains(address) && address != range.nth(0) && address != range.nth(range.size() - 1)
        };
        if !self.owned.iter().any(|own| own == wanted) && !wanted.parse().is_ok_and(is_usable) {
            return Err(format!(
                "failed to allocate IP {wanted}: the provided IP is not in the valid range. The range of valid IPs is {range}"
            ));
        }
        if self.claim(wanted) {
            Ok(())
        } else {
            Err(format!("failed to allocate IP {wanted}: provided IP is already allocated"))
        }
    }

    fn claim_port(&mut self, wanted: &Value) -> Result<(), String> {
        if !u128::try_from(wanted.int()).is_ok_and(|port| NODE_PORTS.contains(&port)) {
            return Err(format!(
                "provided port is not in the valid range. The range of valid ports is {}-{}",
                NODE_PORTS.start,
                NODE_PORTS.end - 1
            ));
        }
        if self.claim(&wanted.to_string()) { Ok(()) } else { Err("provided port is already allocated".into()) }
    }

    fn pick_port(&mut self) -> ApiResult<Value> {
        Ok(self.pick(NODE_PORTS, 32, |port| port.to_string(), "node port")?.parse::<i64>().ok().into())
    }

    /// The lowest part of a range is what people choose by hand, so it is given out last.
    fn pick(
        &mut self,
        range: Range<u128>,
        low_fraction: u128,
        show: impl Fn(u128) -> String,
        what: &str,
    ) -> ApiResult<String> {
        let high = range.start + ((range.end - range.start) / low_fraction).min(256);
        let start = self.core.random.lock().u128(high..range.end);
        let mut candidates = (start..range.end).chain(high..start).chain(range.start..high).map(show);
        candidates
            .find(|candidate| self.take(candidate))
            .ok_or_else(|| ApiError::internal(format!("every {what} is taken; delete a Service to free one")))
    }
}
