//! The main job, from end to end.

use std::collections::{BTreeMap, BTreeSet};

use skeg_api::Object;
use skeg_api::core::Pod;

use crate::harness::{Cluster, IMAGE, NEXT_IMAGE, eventually, eventually_is, web};

fn web_pods(cluster: &Cluster) -> Vec<Pod> {
    cluster.get("pods -l app=web")["items"].items().iter().cloned().map(Pod::from).collect()
}

/// Waits until there are just so many pods, all Ready.
fn settled(cluster: &Cluster, count: usize) -> Vec<Pod> {
    eventually(|| {
        let pods = web_pods(cluster);
        let is_settled = pods.len() == count && pods.iter().all(|pod| pod.is_ready() && !pod.is_terminating());
        if is_settled { Ok(pods) } else { Err(format!("{} pods, of which some may not be Ready", pods.len())) }
    })
}

fn names(pods: &[Pod]) -> BTreeSet<String> {
    pods.iter().map(|pod| pod.name().into()).collect()
}

fn containers(pods: &[Pod]) -> Vec<(&str, i64)> {
    let statuses = pods.iter().flat_map(|pod| pod.status().container_statuses());
    statuses.map(|status| (status.container_id(), status.restart_count())).collect()
}

/// Waits until the client pod gets just these answers through the Service's name.
fn await_answers(cluster: &Cluster, path: &str, wanted: &BTreeSet<String>) {
    eventually(|| {
        let answers: BTreeSet<String> =
            cluster.in_pod("client", &format!("poll web:80/{path} 60"))?.lines().map(Into::into).collect();
        if answers == *wanted { Ok(()) } else { Err(format!("{answers:?}, not {wanted:?}")) }
    });
}

#[test]
fn a_deployment_serves_scales_heals_rolls_and_outlives_skeg() {
    let cluster = Cluster::with_nodes(2);
    cluster.apply(&web("web", 3));
    cluster.await_rollout("deployment/web");
    cluster.run_pod("client", "node2");
    let pods = settled(&cluster, 3);
    assert_eq!(pods.iter().map(|pod| pod.spec().node_name()).collect::<BTreeSet<_>>().len(), 2);
    await_answers(&cluster, "", &names(&pods));
    for pod in &pods {
        assert_eq!(cluster.kubectl(&format!("logs {}", pod.name())), "serving on 8080");
    }
    eventually(|| {
        cluster.try_kubectl("describe deployment web").and_then(|text| text.find("Scaled up replica set").ok_or(text))
    });

    cluster.kubectl("scale deployment web --replicas=4");
    let victim = settled(&cluster, 4)[0].name().to_owned();
    cluster.kubectl(&format!("delete pod {victim}"));
    let healed = names(&settled(&cluster, 4));
    assert!(!healed.contains(&victim));
    await_answers(&cluster, "", &healed);

    for (command, version) in
        [(format!("set image deployment/web box={NEXT_IMAGE}"), "2"), ("rollout undo deployment/web".into(), "1")]
    {
        cluster.kubectl(&command);
        cluster.await_rollout("deployment/web");
        await_answers(&cluster, "version", &[version.into()].into());
    }

    let before = settled(&cluster, 4);
    for signal in ["INT", "KILL"] {
        let service = cluster.field("service web", "{.spec.clusterIP}").unwrap();
        cluster.hosts.iter().for_each(|host| host.stop_skeg(signal));
        for host in &cluster.hosts {
            assert_eq!(host.testbox(&format!("poll {service}:80/version 10")).unwrap(), ["1"; 10].join("\n"));
        }
        cluster.hosts.iter().for_each(|host| host.start_skeg());
        await_answers(&cluster, "", &names(&before));
        assert_eq!(containers(&web_pods(&cluster)), containers(&before));
    }
}

#[test]
fn a_rollout_keeps_its_budget_at_every_event() {
    const REPLICAS: usize = 6;
    const SURGE: usize = 2;
    const UNAVAILABLE: usize = 1;
    let cluster = Cluster::with_nodes(1);
    cluster.apply(&web("web", REPLICAS as u32));
    settled(&cluster, REPLICAS);
    let list =
        skeg_api::Value::from_json(cluster.kubectl("get --raw /api/v1/namespaces/default/pods").as_bytes()).unwrap();
    let mut pods: BTreeMap<String, Pod> =
        list["items"].items().iter().cloned().map(Pod::from).map(|pod| (pod.name().into(), pod)).collect();
    let since = list["metadata"]["resourceVersion"].str();
    let events =
        cluster.watch(&format!("/api/v1/namespaces/default/pods?watch=1&timeoutSeconds=90&resourceVersion={since}"));
    cluster.kubectl(&format!("set image deployment/web box={NEXT_IMAGE}"));

    let mut most = 0;
    for event in events {
        let pod = Pod::from(event["object"].clone());
        pods.remove(pod.name());
        if event["type"] != "DELETED" && !pod.is_terminating() {
            pods.insert(pod.name().into(), pod);
        }
        let ready = pods.values().filter(|pod| pod.is_ready()).count();
        assert!(pods.len() <= REPLICAS + SURGE, "{} pods after {event}", pods.len());
        assert!(ready >= REPLICAS - UNAVAILABLE, "{ready} Ready pods after {event}");
        most = most.max(pods.len());
        if ready == REPLICAS && pods.values().all(|pod| pod.spec().containers()[0].image() == NEXT_IMAGE) {
            return assert!(most > REPLICAS, "the rollout never surged");
        }
    }
    panic!("the watch ended before the rollout");
}

#[test]
fn sigkill_during_a_rollout_duplicates_no_pod_and_loses_no_write() {
    const REPLICAS: usize = 5;
    let mut cluster = Cluster::with_nodes(1);
    cluster.apply(&web("web", REPLICAS as u32));
    settled(&cluster, REPLICAS);
    // One pod at a time, each with a pause, so that every kill falls inside the rollout.
    let slow =
        r#"{"spec": {"minReadySeconds": 1, "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}}"#;
    cluster.kubectl(&format!("patch deployment web -p '{slow}'"));
    cluster.kubectl(&format!("set image deployment/web box={NEXT_IMAGE}"));

    let mut created = BTreeSet::new();
    let mut note_new_pods = |pods: &[Pod]| {
        created.extend(
            pods.iter().filter(|pod| pod.spec().containers()[0].image() != IMAGE).map(|pod| pod.uid().to_owned()),
        );
        created.len()
    };
    for round in 1..=3 {
        eventually(|| if note_new_pods(&web_pods(&cluster)) >= round { Ok(()) } else { Err("no progress".into()) });
        cluster.kubectl(&format!("create configmap round-{round}"));
        cluster.kill_and_restart_server();
    }
    cluster.await_rollout("deployment/web");
    let pods = settled(&cluster, REPLICAS);
    assert_eq!(note_new_pods(&pods), REPLICAS);
    assert!(containers(&pods).iter().all(|&(_, restarts)| restarts == 0));
    cluster.kubectl("get configmap round-1 round-2 round-3");
    eventually_is(&REPLICAS.to_string(), || {
        cluster.hosts[0].try_run("cat /proc/[0-9]*/comm 2>/dev/null | grep -cx testbox")
    });
    eventually_is(&REPLICAS.to_string(), || cluster.hosts[0].try_run("ip -brief link | grep -c ^skegp"));
}
