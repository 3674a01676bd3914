//! Three servers on three members of etcd.

mod checker;

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use checker::{Action, Operation, is_linearizable};
use futures_util::StreamExt;
use skeg_api::core::ConfigMap;
use skeg_api::{Object, Options, PatchType, Request, Resource, Verb, value};
use skeg_client::{Client, Endpoint, Https, Kubeconfig};
use skeg_pki::{Authority, Profile, Subject};
use tokio::time::timeout;

use crate::harness::{Cluster, Host, NEXT_IMAGE, eventually, eventually_is, web};

const SERVERS: usize = 3;

fn start_etcd(host: &Host) {
    let Host { name, address, .. } = host;
    let peers: Vec<String> =
        (1..=SERVERS).map(|number| format!("node{number}=http://198.18.0.1{number}:2380")).collect();
    let program = crate::harness::shell("command -v etcd");
    host.run(&format!(
        "setsid {program} --name {name} --data-dir /var/lib/etcd --initial-cluster {} \
        --listen-peer-urls http://{address}:2380 --initial-advertise-peer-urls http://{address}:2380 \
        --listen-client-urls https://{address}:2379 --advertise-client-urls https://{address}:2379 --client-cert-auth \
        --trusted-ca-file /etc/etcd-ca.pem --cert-file /etc/etcd.pem --key-file /etc/etcd.pem >>/var/log/etcd.log 2>&1 &",
        peers.join(",")
    ));
}

/// Each host has a member of etcd, with TLS, and a server. All of them start at once.
fn three_servers(flags: &str) -> Cluster {
    let (mut cluster, authority) = (Cluster::sealed(), Authority::generate("etcd CA").unwrap());
    let members: Vec<String> = (1..=SERVERS).map(|number| format!("https://198.18.0.1{number}:2379")).collect();
    let tls = "--etcd-ca /etc/etcd-ca.pem --etcd-cert /etc/etcd.pem --etcd-key /etc/etcd.pem";
    let flags = format!("{flags} --etcd {} {tls} --cluster-secret /etc/secret", members.join(","));
    for _ in 0..SERVERS {
        let host = cluster.add_host();
        let both = Profile { client: true, ..Profile::SERVER };
        let identity = authority.issue(&Subject::new("etcd", &[]), std::slice::from_ref(&host.address), both).unwrap();
        let (own, common) = (identity.to_pem().unwrap(), authority.certificate().pem());
        host.run(&format!(
            "echo '{own}' >/etc/etcd.pem; echo '{common}' >/etc/etcd-ca.pem; echo 'a long enough secret' >/etc/secret"
        ));
        host.skeg_arguments = format!("up {flags}");
        start_etcd(host);
    }
    cluster.hosts[1..].iter().for_each(Host::start_skeg);
    cluster.up(&flags);
    eventually_is("198.18.0.11 198.18.0.12 198.18.0.13", || servers(&cluster));
    cluster
}

fn servers(cluster: &Cluster) -> Result<String, String> {
    cluster.field("endpointslice kubernetes", "{.endpoints[*].addresses[0]}")
}

fn use_server(cluster: &Cluster, index: usize) {
    cluster.kubectl(&format!("config set-cluster skeg --server=https://{}:6443", cluster.hosts[index].address));
}

fn leader(cluster: &Cluster) -> usize {
    let elected =
        |host: &Host| host.log().lines().rfind(|line| line.contains("now runs the controllers")).map(String::from);
    // Each line starts with its time.
    (0..SERVERS).max_by_key(|&index| elected(&cluster.hosts[index])).unwrap()
}

#[test]
fn a_rollout_and_a_joined_node_outlive_the_leader() {
    let mut cluster = three_servers("--node-taint server=yes:PreferNoSchedule");
    let doomed = leader(&cluster);
    let token = cluster.hosts[(doomed + 1) % SERVERS].run("$SKEG token");
    let arguments = format!("join https://{}:6443 --token {token}", cluster.hosts[doomed].address);
    cluster.add_host().skeg_arguments = arguments;
    cluster.hosts[SERVERS].start_skeg();
    eventually_is("3", || cluster.hosts[SERVERS].try_run("wc -l </var/lib/skeg/network/servers"));
    use_server(&cluster, (doomed + 1) % SERVERS);
    cluster.apply(
        &web("web", 3)
            .replace("      containers:", "      nodeSelector: {kubernetes.io/hostname: node4}\n      containers:"),
    );
    cluster.await_rollout("deployment/web");

    cluster.kubectl(&format!("set image deployment/web box={NEXT_IMAGE}"));
    cluster.hosts[doomed].unplug();
    cluster.hosts[doomed].power_off();
    let died = Instant::now();
    eventually(|| cluster.try_kubectl("rollout status deployment/web --timeout=30s"));
    println!("the rollout finished {:?} after the leader's death", died.elapsed());
    eventually_is("2", || servers(&cluster).map(|addresses| addresses.split(' ').count().to_string()));
    eventually_is("2", || cluster.in_pod("deployment/web", "get web:80/version"));

    let stranger = cluster.hosts[SERVERS].try_run(&format!(
        "echo '{}' >/etc/etcd-ca.pem; echo '{}' >/etc/etcd.pem; $SKEG {} --no-node --data-dir /var/lib/other",
        cluster.hosts[(doomed + 1) % SERVERS].run("cat /etc/etcd-ca.pem"),
        cluster.hosts[(doomed + 1) % SERVERS].run("cat /etc/etcd.pem"),
        cluster.hosts[0].skeg_arguments,
    ));
    assert!(stranger.as_ref().unwrap_err().contains("copy the first server's secret"), "{stranger:?}");
}

struct Workload {
    clients: Vec<Client>,
    started: Instant,
    last_value: AtomicU64,
    successes: AtomicU64,
    is_over: AtomicBool,
}

impl Workload {
    /// Reads, writes and swaps the register through one server after another.
    async fn operate(self: Arc<Self>, seed: u64) -> Vec<Operation> {
        let (mut random, mut history, mut known) = (fastrand::Rng::with_seed(seed), Vec::new(), 0);
        while !self.is_over.load(Ordering::SeqCst) {
            let (client, began) = (&self.clients[random.usize(..SERVERS)], self.started.elapsed());
            let new = self.last_value.fetch_add(1, Ordering::SeqCst) + 1;
            let step =
                |kind: &str, number: u64| value!({"op": kind, "path": "/data/value", "value": number.to_string()});
            let (action, steps) = match random.u8(..4) {
                0 => (Action::Write(new), value!([step("replace", new)])),
                1 => (Action::Swap(known, new), value!([step("test", known), step("replace", new)])),
                _ => (Action::Read(0), value!([])),
            };
            let verb = if steps.items().is_empty() { Verb::Get } else { Verb::Patch(PatchType::Json, steps) };
            let reply = timeout(
                Duration::from_millis(500),
                client.call(Request::new(verb, ConfigMap::ID, "default", "register")),
            )
            .await;
            match (reply, action) {
                (Ok(Ok(object)), _) => {
                    known = object["data"]["value"].str().parse().unwrap();
                    let action = if let Action::Read(_) = action { Action::Read(known) } else { action };
                    history.push(Operation { action, began, ended: Some(self.started.elapsed()) });
                    self.successes.fetch_add(1, Ordering::SeqCst);
                }
                (Ok(Err(error)), _) if error.code == 422 => {}
                (_, Action::Read(_)) => {}
                _ => history.push(Operation { action, began, ended: None }),
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        history
    }

    /// The register's revisions and values, up to the last. Whenever its watch ends or stalls, it goes on at the next server.
    async fn observe(self: Arc<Self>, first_server: usize, mut revision: u64) -> Vec<(u64, String)> {
        let mut seen = Vec::new();
        for client in self.clients.iter().cycle().skip(first_server) {
            let options = Options {
                field_selector: "metadata.name=register".into(),
                resource_version: revision.to_string().into(),
                ..Options::default()
            };
            let opening = client.api().watch(Request::new(Verb::List, ConfigMap::ID, "default", "").options(options));
            if let Ok(Ok(mut events)) = timeout(Duration::from_secs(1), opening).await {
                while let Ok(Some(Ok(event))) = timeout(Duration::from_secs(1), events.next()).await {
                    revision = ConfigMap::of(event.object()).revision();
                    match event.object()["data"]["value"].str() {
                        "last" => return seen,
                        value => seen.push((revision, value.into())),
                    }
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        unreachable!()
    }

    fn await_progress(&self) {
        let goal = self.successes.load(Ordering::SeqCst) + 60;
        eventually(|| {
            (self.successes.load(Ordering::SeqCst) >= goal).then_some(()).ok_or("too few requests succeed".into())
        });
    }
}

#[test]
fn under_kills_and_partitions_the_history_is_linearizable_and_watches_miss_nothing() {
    let mut cluster = three_servers("--no-node");
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let tls = Kubeconfig::from_files(&[cluster.kubeconfig()], None).unwrap().endpoint.tls;
    let client = |host: &Host| {
        Client::new(Https::new(Endpoint::new(format!("https://{}:6443", host.address).parse().unwrap(), tls.clone())))
    };
    let clients: Vec<Client> = cluster.hosts.iter().map(client).collect();

    // Servers that are asked for one address at once give it out once.
    for round in 0..10 {
        let claims = clients.iter().zip(0..).map(|(client, index)| async move {
            let mut service = skeg_api::core::Service::named("default", &format!("claim-{round}-{index}"));
            service.raw_mut()["spec"] = value!({"clusterIP": format!("10.96.1.{round}"), "ports": [{"port": 80}]});
            client.create(&service).await
        });
        assert!(runtime.block_on(futures_util::future::join_all(claims)).iter().flatten().count() <= 1);
    }

    let created = cluster
        .kubectl("create configmap register --from-literal=value=0 -o jsonpath={.metadata.resourceVersion}")
        .parse()
        .unwrap();
    let workload = Arc::new(Workload {
        clients,
        started: Instant::now(),
        last_value: 0.into(),
        successes: 0.into(),
        is_over: false.into(),
    });
    let operators: Vec<_> = (0..4).map(|seed| runtime.spawn(workload.clone().operate(seed))).collect();
    let observers: Vec<_> =
        (0..SERVERS).map(|server| runtime.spawn(workload.clone().observe(server, created))).collect();
    workload.await_progress();
    // Clients can still reach this server, but it and its member of etcd can reach no other.
    let wall = "add table ip wall; add chain ip wall in { type filter hook input priority 0; }; add rule ip wall in ip saddr 198.18.0.12-198.18.0.13 drop";
    cluster.hosts[0].run(&format!("nft '{wall}'"));
    eventually(|| cluster.hosts[0].try_run("grep 'not serving' /var/log/skeg.log"));
    workload.await_progress();
    cluster.hosts[0].run("nft delete table ip wall");
    eventually(|| cluster.try_kubectl("get --raw /readyz"));
    // A restarted server has no history from before its start, so one server stays up for the watches.
    cluster.hosts[1].stop_skeg("KILL");
    workload.await_progress();
    cluster.hosts[1].start_skeg();
    cluster.hosts[2].power_off();
    workload.await_progress();
    cluster.hosts[2].power_on();
    start_etcd(&cluster.hosts[2]);
    cluster.hosts[2].start_skeg();
    eventually_is("198.18.0.11 198.18.0.12 198.18.0.13", || servers(&cluster));
    workload.await_progress();

    workload.is_over.store(true, Ordering::SeqCst);
    let history: Vec<Operation> =
        operators.into_iter().flat_map(|operator| runtime.block_on(operator).unwrap()).collect();
    println!(
        "{} operations, {} of unknown outcome",
        history.len(),
        history.iter().filter(|operation| operation.ended.is_none()).count()
    );
    if !is_linearizable(&history) {
        let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("history.txt");
        fs::write(&path, format!("{history:#?}")).unwrap();
        panic!("the history is not linearizable; it is in {}", path.display());
    }
    eventually(|| cluster.try_kubectl(r#"patch configmap register -p '{"data": {"value": "last"}}'"#));
    let ends = observers
        .into_iter()
        .map(|observer| runtime.block_on(async { timeout(Duration::from_secs(60), observer).await }));
    let watches: Vec<_> = ends.map(|seen| seen.unwrap().unwrap()).collect();
    assert!(watches.iter().all(|seen| *seen == watches[0]) && watches[0].is_sorted_by(|a, b| a.0 < b.0));
    let values: BTreeSet<&str> = watches[0].iter().map(|(_, value)| value.as_str()).collect();
    for operation in history.iter().filter(|operation| operation.ended.is_some()) {
        if let Action::Write(value) | Action::Swap(_, value) = operation.action {
            assert!(values.contains(value.to_string().as_str()), "no watch saw {operation:?}");
        }
    }
}
