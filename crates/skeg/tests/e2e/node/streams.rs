//! Logs, exec, attach, port-forward, the proxies and metrics, on the server's own node and on a joined one.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use crate::harness::{Cluster, eventually, eventually_is, output, web};

const NODES: [&str; 2] = ["node1", "node2"];

fn kubectl(cluster: &Cluster, websockets: bool, arguments: &str) -> Command {
    let mut command = cluster.command("kubectl");
    for switch in ["KUBECTL_REMOTE_COMMAND_WEBSOCKETS", "KUBECTL_PORT_FORWARD_WEBSOCKETS"] {
        command.env(switch, websockets.to_string());
    }
    command.args(arguments.split(' '));
    command
}

#[test]
fn exec_attach_and_port_forward_work_over_websocket_and_spdy() {
    let cluster = Cluster::with_nodes(2);
    let bulk = "0123456789".repeat(300_000);
    for (node, websockets) in NODES.into_iter().flat_map(|node| [(node, true), (node, false)]) {
        let (name, run) = (format!("{node}-{websockets}"), |arguments: String, input: &str| {
            output(&mut kubectl(&cluster, websockets, &arguments), input)
        });
        let echo = "{name: echo, image: IMAGE, args: [cat, +, exit, '5'], stdin: true, stdinOnce: true}";
        cluster
            .start_pods(&[(&name, &format!("nodeName: {node}, restartPolicy: Never, containers: [{{BOX}}, {echo}]"))]);
        let exec = format!("exec -i {name} -c box -- /testbox");
        assert!(run(format!("{exec} cat"), &bulk).unwrap() == bulk);
        let failure = run(format!("{exec} complain oops + echo fine + exit 7"), "").unwrap_err();
        assert_eq!(failure, "oops\ncommand terminated with exit code 7\nfine");
        assert!(run(format!("exec {name} -c box -- missing"), "").unwrap_err().contains("executable file not found"));
        assert_eq!(run(format!("attach -qi {name} -c echo"), "hello\n").unwrap(), "hello");
        cluster.await_field(&name, "{.status.containerStatuses[1].state.terminated.exitCode}", "5");

        // `script` gives kubectl the terminal that -t needs.
        let mut terminal = cluster.command("script");
        terminal.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets.to_string());
        terminal.args([
            "-qec",
            &format!("kubectl exec -it {name} -c box -- /testbox readlink /proc/self/fd/0"),
            "/dev/null",
        ]);
        assert!(output(&mut terminal, "").unwrap().contains("/dev/pts/0"));

        let mut forwarder = kubectl(&cluster, websockets, &format!("port-forward {name} :8080"))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut said = BufReader::new(forwarder.stdout.take().unwrap()).lines();
        let address = said.next().unwrap().unwrap().split(' ').nth(2).unwrap().to_owned();
        let replies = [("/client", "127.0.0.1".len()), ("/bytes/3000000", 3_000_000)].map(|(path, size)| {
            let (mut connection, mut reply) = (TcpStream::connect(&address).unwrap(), String::new());
            write!(connection, "GET {path} HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
            connection.read_to_string(&mut reply).unwrap();
            reply.split_once("\r\n\r\n").map(|(_, body)| body.len()) == Some(size)
        });
        forwarder.kill().and_then(|()| forwarder.wait()).unwrap();
        assert_eq!(replies, [true; 2]);
    }
}

#[test]
fn logs_proxies_and_metrics_reach_every_node() {
    let cluster = Cluster::with_nodes(2);
    for node in NODES {
        let talker = format!("talker-{node}");
        let spec = "containers: [{BOX, args: [count, '3', '0', +, await, /go, +, echo, more, +, await, /end]}]";
        cluster.start_pods(&[(&talker, &format!("nodeName: {node}, restartPolicy: Never, {spec}"))]);
        eventually_is("1\n2\n3", || cluster.try_kubectl(&format!("logs {talker} --since=1h")));
        for (options, wanted) in
            [("--tail=1", "3"), ("--limit-bytes=3", "1\n2"), ("--since-time=2999-01-01T00:00:00Z", "")]
        {
            assert_eq!(cluster.kubectl(&format!("logs {talker} {options}")), wanted);
        }
        assert!(cluster.kubectl(&format!("logs {talker} --timestamps")).ends_with("Z 3"));
        assert!(
            cluster.try_kubectl(&format!("logs {talker} -p")).unwrap_err().contains("previous terminated container")
        );
        let mut follower =
            kubectl(&cluster, true, &format!("logs -f --tail=1 {talker}")).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "3");
        cluster.inside(&talker, "write /go x");
        assert_eq!(lines.next().unwrap(), "more");
        cluster.hosts[NODES.iter().position(|name| *name == node).unwrap()]
            .run("touch /proc/$(pgrep -f '^/testbox count')/root/end");
        assert!(lines.next().is_none() && follower.wait().unwrap().success());

        cluster.run_pod(node, node);
        let seen = cluster.kubectl(&format!("--as=admin --as-group=system:masters get --raw /api/v1/namespaces/default/pods/{node}:8080/proxy/request?a=b"));
        assert!(
            seen.starts_with("GET /request?a=b HTTP/1.1") && !seen.to_lowercase().contains("impersonate"),
            "{seen}"
        );
        cluster.kubectl(&format!("expose pod {node} --port 80 --target-port 8080"));
        eventually_is(node, || {
            cluster.try_kubectl(&format!("get --raw /api/v1/namespaces/default/services/{node}:80/proxy/"))
        });
        let summary = cluster.get_raw(&format!("/api/v1/nodes/{node}/proxy/stats/summary"));
        let stats = summary["pods"].items().iter().find(|pod| pod["podRef"]["name"] == node).unwrap();
        assert!(
            stats["containers"][0]["memory"]["workingSetBytes"].int() > 0
                && stats["containers"][0]["rootfs"]["usedBytes"].int() > 0
        );
    }
    for kind in ["nodes", "pods"] {
        let table = cluster.kubectl(&format!("top {kind} --no-headers"));
        assert_eq!(table.lines().map(|row| row.split(' ').next().unwrap()).collect::<Vec<_>>(), NODES, "{table}");
    }
    cluster.hosts[1].stop_skeg("KILL");
    eventually(|| {
        cluster
            .try_kubectl("logs node2")
            .err()
            .filter(|error| error.contains("not connected"))
            .ok_or("it still answers".into())
    });
}

impl Cluster {
    fn get_raw(&self, path: &str) -> skeg_api::Value {
        skeg_api::Value::from_json(self.kubectl(&format!("get --raw {path}")).as_bytes()).unwrap()
    }
}

#[test]
fn rollouts_of_a_server_that_exits_on_sigterm_lose_no_request() {
    let cluster = Cluster::with_nodes(2);
    cluster.apply(&web("web", 3));
    cluster.await_rollout("deployment/web");
    let address = cluster.field("service web", "{.spec.clusterIP}").unwrap();
    let clients = cluster.hosts.iter().map(|host| {
        eventually(|| host.testbox(&format!("get {address}:80/")));
        // Each request is slow, so that some are in flight whenever a pod is told to stop.
        let script = format!(
            "for round in $(seq 3000); do test ! -e /run/enough || exit 0; $TESTBOX poll {address}:80/delay/20 5; done"
        );
        let mut client = host.command(&script);
        std::thread::spawn(move || output(&mut client, "").unwrap())
    });
    let clients: Vec<_> = clients.collect();
    for round in 0..3 {
        cluster.kubectl(&format!("set env deployment/web ROUND={round}"));
        cluster.await_rollout("deployment/web");
    }
    eventually_is("3", || Ok(cluster.get("pods")["items"].items().len().to_string()));
    cluster.hosts.iter().for_each(|host| drop(host.run("touch /run/enough")));
    for answers in clients.into_iter().map(|client| client.join().unwrap()) {
        let lost: Vec<_> = answers.lines().filter(|answer| !answer.starts_with("web-")).collect();
        assert!(!answers.is_empty() && lost.is_empty(), "{lost:?}");
    }
}
