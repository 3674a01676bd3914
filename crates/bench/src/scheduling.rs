//! The controllers and the scheduler, against Node objects with no machine behind them.

use std::time::Instant;

use anyhow::Result;
use http_body_util::BodyExt;
use skeg_api::{
    Api, Options, Request, Resource, Time, Verb,
    apps::Deployment,
    core::{Node, Pod},
    meta::DeleteOptions,
    value,
};
use skeg_client::wire;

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

    // Nothing changes a bound pod here, so each line is one more.
    let bound = run
        .request(Verb::List, Pod::ID, "")
        .options(Options { field_selector: "spec.nodeName!=".into(), ..Options::default() });
    let open = async || {
        anyhow::Ok(run.admin.send(wire::encode(&Verb::List, &wire::watch_path_of(&bound))?).await?.into_body())
    };
    let mut watch = open().await?;
    let (began, mut count) = (Instant::now(), 0);
    run.admin.call(run.request(Verb::Create(deployment(REPLICAS, &template)), Deployment::ID, "")).await?;
    while count < REPLICAS {
        let Some(frame) = watch.frame().await else {
            // Upstream ends a watch that a burst outruns. A new one tells of every bound pod again.
            (watch, count) = (open().await?, 0);
            continue;
        };
        count += frame?.data_ref().map_or(0, |data| data.iter().filter(|byte| **byte == b'\n').count());
    }
    report("pods created and bound on 500 nodes", REPLICAS as f64 / began.elapsed().as_secs_f64(), "a second");
    drop(watch);

    run.delete_namespace().await?;
    let fakes = Options { label_selector: LABEL.into(), ..Options::default() };
    run.admin.call(Request::new(Verb::DeleteCollection(DeleteOptions::new()), Node::ID, "", "").options(fakes)).await?;
    Ok(())
}
