//! Works that run real containers.

use std::time::Instant;

use anyhow::Result;
use skeg_api::{Api, PatchType, Resource, Verb, WatchEvent, apps::Deployment, core::Pod, value};

use crate::run::{Run, deployment, report_spread, report_time, until};

const STARTS: usize = 30;
const REPLICAS: usize = 100;

pub async fn start(run: &Run) -> Result<()> {
    let (mut events, mut times) = (run.watch(Pod::ID, "").await?, Vec::new());
    // The first one pulls the image, and is not counted.
    for name in (0..=STARTS).map(|number| format!("pod-{number}")) {
        let began = Instant::now();
        run.admin.call(run.request(Verb::Create(run.pod(&name)), Pod::ID, "")).await?;
        until(&mut events, |event| {
            event.object()["metadata"]["name"] == name.as_str() && Pod::of(event.object()).is_ready()
        })
        .await?;
        times.push(began.elapsed());
    }
    report_spread("pod create to Ready", times.split_off(1));
    Ok(())
}

pub async fn roll_out(run: &Run) -> Result<()> {
    let mut events = run.watch(Deployment::ID, "bench").await?;
    let is_complete = |generation: i64, replicas: usize| {
        move |event: &WatchEvent| {
            let status = Deployment::of(event.object()).status();
            status.observed_generation() == generation
                && [status.replicas(), status.updated_replicas(), status.available_replicas()] == [replicas as i64; 3]
        }
    };
    run.admin.call(run.request(Verb::Create(deployment(1, &run.pod(""))), Deployment::ID, "")).await?;
    until(&mut events, is_complete(1, 1)).await?;
    let steps = [
        (None, 0, value!({"spec": {"replicas": 0}})),
        (Some("Deployment from 0 to 100 available"), REPLICAS, value!({"spec": {"replicas": REPLICAS}})),
        (
            Some("rolling update of 100"),
            REPLICAS,
            value!({"spec": {"template": {"metadata": {"labels": {"version": "next"}}}}}),
        ),
    ];
    for ((name, replicas, patch), generation) in steps.into_iter().zip(2..) {
        let began = Instant::now();
        run.admin.call(run.request(Verb::Patch(PatchType::Merge, patch), Deployment::ID, "bench")).await?;
        until(&mut events, is_complete(generation, replicas)).await?;
        name.into_iter().for_each(|name| report_time(name, began.elapsed()));
    }
    Ok(())
}
