//! The controllers and the scheduler, against Node objects with no machine behind them.

use std::time::Instant;

use anyhow::Result;
use skeg_api::{
    Api, Options, Request, Resource, Time, Verb,
    apps::Deployment,
    core::{Node, Pod},
    meta::DeleteOptions,
    value,
};

use crate::run::{Run, deployment, report};

const NODES: usize = 500;
const REPLICAS: usize = 5000;
const LABEL: &str = "bench.example.com/fake";

pub async fn bind(run: &Run) -> Result<()> {
    let create = |number| {
        let ready = value!({"type": "Ready", "status": "True", "lastHeartbeatTime": Time::now()});
        let status = value!({"capacity": {"cpu": "32", "memory": "128Gi", "pods": "110"}, "conditions": [ready]});
        Request::new(
            Verb::Create(
                value!({"metadata": {"name": format!("fake-{number}"), "labels": {(LABEL): "true"}}, "status": status}),
            ),
            Node::ID,
            "",
            "",
        )
    };
    run.flood(NODES, create).await?;
    let mut template = run.pod("");
    template["spec"].set("nodeSelector", value!({(LABEL): "true"}));
    template["spec"].set("tolerations", value!([{"operator": "Exists"}]));
    template["spec"].set("terminationGracePeriodSeconds", 0);

    let bound = run
        .request(Verb::List, Pod::ID, "")
        .options(Options { field_selector: "spec.nodeName!=".into(), ..Options::default() });
    let (all_bound, began) = (crate::tally::open(&run.admin, &bound, REPLICAS).await?, Instant::now());
    run.admin.call(run.request(Verb::Create(deployment(REPLICAS, &template)), Deployment::ID, "")).await?;
    all_bound.await?;
    report("pods created and bound on 500 nodes", REPLICAS as f64 / began.elapsed().as_secs_f64(), "a second");

    run.delete_namespace().await?;
    let fakes = Options { label_selector: LABEL.into(), ..Options::default() };
    run.admin.call(Request::new(Verb::DeleteCollection(DeleteOptions::new()), Node::ID, "", "").options(fakes)).await?;
    Ok(())
}
