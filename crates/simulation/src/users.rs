//! What people do to the cluster while it is busy.

use std::time::Duration;

use anyhow::Result;
use skeg_api::{
    ApiResult, Object, Options, PatchType, Reason, Request, Resource, Value, Verb,
    core::{Namespace, Node, Pod},
    meta::DeleteOptions,
    value,
};
use skeg_client::{Client, found};
use tokio::time::sleep;

use crate::{
    ledger::{Promise, Shared},
    nodes::Nodes,
    workloads::{Declaration, MOST_REPLICAS, NAMESPACE, NODES, Workload},
};

/// Longer than a node's grace period and its pods' patience together.
const OUTAGE: Duration = Duration::from_secs(70);

pub struct User {
    pub client: Client,
    pub ledger: Shared,
    pub nodes: Nodes,
    pub random: fastrand::Rng,
    pub workloads: Vec<Workload>,
    pub has_deleted_namespace: bool,
}

impl User {
    pub async fn set_up(&mut self) -> Result<()> {
        self.client.create(&Namespace::named("", NAMESPACE)).await?;
        for at in 0..NODES {
            self.nodes.add(&format!("node{at}")).await?;
        }
        for workload in &self.workloads {
            self.ledger.lock().await.promises.insert(workload.name.into(), workload.promise());
            for declaration in workload.companions.iter().chain([&workload.main]) {
                self.create(declaration).await?;
            }
        }
        Ok(())
    }

    pub async fn meddle(&mut self) -> Result<()> {
        let mut lost = None;
        for _ in 0..self.random.u8(2..8) {
            sleep(Duration::from_millis(self.random.u64(..8000))).await;
            let at = self.random.usize(..self.workloads.len());
            match self.random.u8(..16) {
                0 | 1 => self.resize(at).await?,
                2 => self.delete_pod().await?,
                3 => self.delete(at).await?,
                4 | 5 if lost.is_none() => {
                    // A DaemonSet's budget is for the nodes that can take pods.
                    *self.ledger.lock().await.accidents.entry("daemon".into()).or_default() += 1;
                    self.nodes.disconnect(lost.insert(format!("node{}", self.random.i64(0..NODES))));
                }
                6 if self.workloads[at].name == "web" => {
                    let paused = self.random.bool();
                    self.edit(at, value!({"paused": paused})).await?;
                }
                _ => self.change(at).await?,
            }
        }
        if let Some(node) = lost {
            sleep(OUTAGE).await;
            self.mend(&node).await?;
        }
        sleep(Duration::from_millis(self.random.u64(..20_000))).await;
        if self.random.u8(..12) == 0 {
            self.has_deleted_namespace = true;
            self.ledger.lock().await.promises.clear();
            self.client.delete::<Namespace>("", NAMESPACE, DeleteOptions::new()).await?;
            sleep(Duration::from_secs(3)).await;
        }
        Ok(())
    }

    /// Leaves only declarations that can be met.
    pub async fn relent(&mut self) -> Result<()> {
        for at in 0..self.workloads.len() {
            match self.workloads[at].name {
                "hog" => self.remove(at, "Background").await?,
                "batch" => self.edit(at, value!({"suspend": false})).await?,
                "web" => {
                    let template = &self.workloads[at].main.object["spec"]["template"];
                    let is_broken = template["spec"]["containers"][0]["image"] == "broken";
                    self.edit(at, value!({"paused": false})).await?;
                    if is_broken {
                        self.set_image(at, "v0").await?;
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    async fn create(&self, Declaration { resource, object }: &Declaration) -> ApiResult<Value> {
        let namespace = object["metadata"]["namespace"].str();
        self.client.call(Request::new(Verb::Create(object.clone()), resource.clone(), namespace, "")).await
    }

    async fn call(&self, at: usize, verb: Verb) -> Result<()> {
        let workload = &self.workloads[at];
        found(self.client.call(Request::new(verb, workload.main.resource.clone(), NAMESPACE, workload.name)).await)?;
        Ok(())
    }

    async fn edit(&mut self, at: usize, spec: Value) -> Result<()> {
        spec.entries().iter().for_each(|(field, value)| self.workloads[at].main.object["spec"].set(field, value));
        self.call(at, Verb::Patch(PatchType::Merge, value!({"spec": spec}))).await
    }

    async fn set_image(&mut self, at: usize, image: &str) -> Result<()> {
        let mut template = self.workloads[at].main.object["spec"]["template"].clone();
        template["spec"]["containers"].items_mut()[0].set("image", image);
        self.edit(at, value!({"template": template})).await
    }

    async fn change(&mut self, at: usize) -> Result<()> {
        let image = format!("v{}", self.random.u8(..3));
        match self.workloads[at].name {
            "web" if self.random.u8(..4) == 0 => self.set_image(at, "broken").await,
            "web" | "database" | "daemon" => self.set_image(at, &image).await,
            "batch" if self.random.u8(..4) == 0 => {
                let suspend = !self.workloads[at].main.object["spec"]["suspend"].is_true();
                self.ledger.lock().await.has_suspended = true;
                self.edit(at, value!({"suspend": suspend})).await
            }
            "guarded" => self.evict_all().await,
            _ => self.delete_pod().await,
        }
    }

    /// As a drain does: the budget must refuse all but a few.
    async fn evict_all(&self) -> Result<()> {
        let guarded = Options { label_selector: "app=guarded".into(), ..Options::default() };
        for pod in self.client.list::<Pod>(NAMESPACE, guarded).await? {
            let eviction = value!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name(), "namespace": NAMESPACE}});
            match found(self.client.post::<Pod>(NAMESPACE, pod.name(), "eviction", eviction).await) {
                Err(error) if !error.is(Reason::TooManyRequests) => return Err(error.into()),
                _ => sleep(Duration::from_millis(200)).await,
            }
        }
        Ok(())
    }

    async fn delete_pod(&mut self) -> Result<()> {
        if let Some(pod) = self.random.choice(self.client.list::<Pod>(NAMESPACE, Options::default()).await?) {
            self.client.delete::<Pod>(NAMESPACE, pod.name(), DeleteOptions::new()).await?;
        }
        Ok(())
    }

    /// Scaling in proportion may remove ready pods, so from here on only the higher ceiling is promised.
    async fn resize(&mut self, at: usize) -> Result<()> {
        let name = self.workloads[at].name;
        if !matches!(name, "web" | "database") {
            return Ok(());
        }
        let replicas = self.random.i64(0..=MOST_REPLICAS);
        self.workloads[at].main.object["spec"].set("replicas", replicas);
        if let Some(promise) = self.ledger.lock().await.promises.get_mut(name) {
            *promise =
                Promise { ceiling: promise.ceiling.max(self.workloads[at].promise().ceiling), ..Promise::default() };
        }
        self.edit(at, value!({"replicas": replicas})).await
    }

    async fn remove(&mut self, at: usize, policy: &str) -> Result<()> {
        let name = self.workloads[at].name;
        self.ledger.lock().await.promises.remove(name);
        self.call(at, Verb::Delete(DeleteOptions::new().with_propagation_policy(policy))).await
    }

    /// Deletes a workload in one of the three ways, and sometimes declares it again.
    async fn delete(&mut self, at: usize) -> Result<()> {
        let policy = ["Background", "Foreground", "Orphan"][self.random.usize(..3)];
        self.remove(at, if self.workloads[at].name == "hog" { "Foreground" } else { policy }).await?;
        if self.random.bool() {
            sleep(Duration::from_millis(self.random.u64(..3000))).await;
            match self.create(&self.workloads[at].main).await {
                Err(error) if !error.is(Reason::AlreadyExists) => return Err(error.into()),
                _ => {}
            }
        }
        Ok(())
    }

    /// The node comes back, or is given up and replaced.
    async fn mend(&mut self, node: &str) -> Result<()> {
        if self.random.bool() {
            self.nodes.connect(node);
            return Ok(());
        }

        self.client.call(Request::new(Verb::Delete(DeleteOptions::new()), Node::ID, "", node)).await?;
        self.nodes.add("spare").await
    }
}
