//! The command line, and what it says when something is wrong.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

use crate::harness::{Cluster, SKEG, eventually, output};

#[track_caller]
fn assert_one_line(outcome: Result<String, String>, wanted: &str) {
    let message = outcome.unwrap_err();
    assert!(message.contains(wanted) && message.lines().count() == 1, "{message}");
}

#[test]
fn the_api_alone_keeps_its_objects_and_prints_a_kubeconfig_that_works() {
    let mut cluster = Cluster::api_only("");
    assert_eq!(fs::metadata(cluster.kubeconfig()).unwrap().permissions().mode() & 0o777, 0o600);
    cluster.kubectl("create configmap kept --from-literal=a=b");
    cluster.kill_and_restart_server();
    let printed = output(Command::new(SKEG).args(["kubeconfig", "--data-dir"]).arg(cluster.data_dir()), "").unwrap();
    fs::write(cluster.kubeconfig(), printed).unwrap();
    assert_eq!(cluster.get("configmap kept")["data"]["a"], "b");
    assert_eq!(cluster.get("nodes")["items"].items().len(), 0);
}

#[test]
fn each_obstacle_gets_one_line_with_its_mend() {
    let (running, folder) = (Cluster::api_only(""), tempfile::tempdir().unwrap());
    let skeg = |data: &std::path::Path, words: &str| {
        output(Command::new(SKEG).args(words.split(' ')).arg("--data-dir").arg(data), "")
    };
    let up = |flags: &str| skeg(folder.path(), &format!("up --no-node {flags}"));
    assert_one_line(skeg(&running.data_dir(), "up --no-node"), "another skeg is using");
    assert_one_line(skeg(folder.path(), "token"), "run this on the server");
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    assert_one_line(up(&format!("--listen={}", taken.local_addr().unwrap())), "choose another with --listen");
    assert_one_line(up("--listen=127.0.0.1:0 --pod-range=10.96.0.0/12"), "overlap");
    assert_one_line(up("--listen=127.0.0.1:0 --tls-san=a/b"), "--tls-san");
    assert!(up("--pod-range=10.42.0.0/16,fd00::/48").unwrap_err().contains("IPv4 only"));
    fs::write(folder.path().join("format"), "skeg data 99\n").unwrap();
    assert_one_line(up("--listen=127.0.0.1:0"), "use a newer skeg");
}

#[test]
fn an_ordinary_user_gets_the_api_but_no_node_and_sudo_hands_over_the_kubeconfig() {
    let mut cluster = Cluster::sealed();
    let host = cluster.add_host();
    host.run("touch /run/skeg-copy; mount --bind $SKEG /run/skeg-copy; install -d -o 4321 /var/lib/home");
    let as_user = "HOME=/var/lib/home setpriv --reuid=4321 --regid=4321 --clear-groups";
    assert_one_line(host.try_run(&format!("{as_user} /run/skeg-copy up")), "use sudo, or `skeg up --no-node`");
    host.run(&format!("{as_user} /run/skeg-copy up --no-node --listen=127.0.0.1:0 >/dev/null 2>&1 &"));
    eventually(|| host.try_run("test -e /var/lib/home/.local/share/skeg/kubeconfig"));

    host.run("SUDO_UID=4321 SUDO_GID=4321 $SKEG up >/var/log/skeg.log 2>&1 &");
    eventually(|| host.try_run("grep 'export KUBECONFIG=/var/lib/skeg/kubeconfig' /var/log/skeg.log"));
    host.run(&format!("{as_user} cat /var/lib/skeg/kubeconfig"));
    assert!(host.try_run(&format!("{as_user} cat /var/lib/skeg/server/authority.pem")).is_err());
    assert_eq!(fs::metadata(host.disk.join("var/lib/skeg/kubeconfig")).unwrap().uid(), 4321);
    assert_one_line(host.try_run("$SKEG up --data-dir /var/lib/other"), "another skeg is running a node on this host");
}
