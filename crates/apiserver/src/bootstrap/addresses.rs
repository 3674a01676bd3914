//! An IPAddress object for each Service's address. They only show what is taken: allocation reads the Services.

use std::{net::IpAddr, sync::Arc};

use skeg_api::{ApiResult, Object, Request, Resource, Text, Verb, core::Service, networking::IPAddress, value};

use crate::server::Core;

const MANAGED_BY: (&str, &str) = ("ipaddress.kubernetes.io/managed-by", "ipallocator.k8s.io");

pub async fn mirror(core: Arc<Core>) {
    let core = &core;
    let of_services = super::follow(core.cache.of::<Service>(), async |(_, service)| {
        let spec = Service::of(&service.value).spec();
        // A Service that became an ExternalName no longer says which address it had.
        let addresses: Vec<Text> = match spec.r#type() {
            "ExternalName" => core.cache.all::<IPAddress>("").iter().map(|record| record.name().into()).collect(),
            _ => {
                spec.cluster_ips().iter().filter(|address| address.parse::<IpAddr>().is_ok()).map(Text::from).collect()
            }
        };
        for address in addresses {
            align(core, &address).await?;
        }
        Ok(())
    });
    let of_records = super::follow(core.cache.of::<IPAddress>(), async |(_, record)| align(core, record.name()).await);
    tokio::join!(of_services, of_records);
}

async fn align(core: &Core, address: &str) -> ApiResult<()> {
    let record = core.cache.get::<IPAddress>("", address);
    let parent = core
        .cache
        .of::<Service>()
        .by_term(address)
        .first()
        .map(|service| value!({"resource": "services", "namespace": service.namespace(), "name": service.name()}));
    let outcome = match (record, parent) {
        (None, Some(parent)) => {
            let labels = value!({"ipaddress.kubernetes.io/ip-family": "IPv4", (MANAGED_BY.0): MANAGED_BY.1});
            let record = value!({"metadata": {"name": address, "labels": labels}, "spec": {"parentRef": parent}});
            core.request(Request::new(Verb::Create(record), IPAddress::ID, "", "")).await
        }
        (Some(record), parent)
            if record.labels().get(MANAGED_BY.0) == Some(MANAGED_BY.1)
                && parent.as_ref() != Some(&record.spec().raw()["parentRef"]) =>
        {
            core.request(Request::new(Verb::Delete(Default::default()), IPAddress::ID, "", address)).await
        }
        _ => return Ok(()),
    };
    // Both followers may act on one address at once.
    outcome.map(drop).or_else(|error| if matches!(error.code, 404 | 409) { Ok(()) } else { Err(error) })
}
