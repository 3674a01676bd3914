//! `skeg why`: where a declaration is stuck on its way to serving requests. It uses only the public API, so it works
//! on any Kubernetes.

#![forbid(unsafe_code)]

mod deletion;
mod disputes;
mod finding;
mod placement;
mod pods;
mod probing;
mod snapshot;
mod traffic;
mod workloads;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use finding::{Finding, harmless};
use probing::Prober;
use skeg_api::{AnyObject, Object, Time, table};
use skeg_client::{Client, Https, Kubeconfig};
use snapshot::{Kind, SUBJECTS, Snapshot};
use tokio::time::Instant;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct WhyFlags {
    /// A workload, Pod, Service, Ingress, claim, Node or Namespace, such as deployment/web [default: all that is unhealthy]
    #[arg(value_name = "KIND/NAME", num_args = 0..=2)]
    subject: Vec<String>,
    /// The namespace [default: that of the context]
    #[arg(short, long)]
    namespace: Option<String>,
    /// With no KIND/NAME, look in every namespace
    #[arg(short = 'A', long, conflicts_with_all = ["namespace", "subject"])]
    all_namespaces: bool,
    /// The kubeconfig's context [default: the current one]
    #[arg(long)]
    context: Option<String>,
    /// [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Also GET this path from each endpoint, and expect success
    #[arg(long)]
    path: Option<String>,
    #[arg(short, long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"])]
    output: String,
    /// Wait until it serves, or until it plainly cannot
    #[arg(long)]
    wait: bool,
    /// How long --wait may take
    #[arg(long, value_name = "DURATION", default_value = "10m", requires = "wait")]
    timeout: jiff::SignedDuration,
}

/// Exits with 0 if the subject serves, 1 if it is stuck, and 2 if that cannot be told.
pub fn why(flags: &WhyFlags) -> ExitCode {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(report(flags))) {
        Ok(is_stuck) => u8::from(is_stuck).into(),
        Err(error) => {
            eprintln!("skeg: {}", harmless(&format!("{error:#}")));
            2.into()
        }
    }
}

async fn report(flags: &WhyFlags) -> Result<bool> {
    let subject = (!flags.subject.is_empty()).then(|| parse_subject(&flags.subject.join("/"))).transpose()?;
    let config = match &flags.kubeconfig {
        Some(path) => Kubeconfig::from_files(std::slice::from_ref(path), flags.context.as_deref()),
        None => Kubeconfig::from_environment(flags.context.as_deref()),
    }?;
    let namespace = match &subject {
        Some((kind, name)) if kind.name == "Namespace" => name,
        _ if flags.all_namespaces => "",
        _ => flags.namespace.as_deref().unwrap_or(&config.namespace),
    };
    let api = Https::new(config.endpoint.clone());
    let (client, prober) = (Client::new(api.clone()), Prober { api: &api, path: flags.path.as_deref() });
    let (began, mut last_progress) = (Instant::now(), String::new());
    let finding = loop {
        let snapshot = Snapshot::take(&client, namespace).await?;
        let mut finding = snapshot.answer(subject.as_ref(), namespace)?;
        prober.complete(&mut finding).await;
        finding.drop_healthy();
        let problems = finding.problems();
        let is_waiting = flags.wait
            && began.elapsed() < flags.timeout.unsigned_abs()
            && !problems.iter().any(|stuck| stuck.is_final);
        let Some(first) = problems.into_iter().min_by_key(|stuck| stuck.stage).filter(|_| is_waiting) else {
            break finding;
        };
        let progress = harmless(&format!("{}; at {}: {}", finding.summary, first.stage.name(), first.evidence[0]));
        if std::mem::replace(&mut last_progress, progress) != last_progress {
            eprintln!("{:>4}s  {last_progress}", began.elapsed().as_secs());
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    };
    let text = if flags.output == "json" {
        format!("{}\n", finding.to_json(Time::now()))
    } else {
        finding.to_text(Time::now())
    };
    io::stdout().write_all(text.as_bytes()).context("cannot print the answer")?;
    Ok(finding.stuck_at().is_some())
}

/// Takes a kind by any name that kubectl does.
fn parse_subject(text: &str) -> Result<(&'static Kind, String)> {
    let Some((word, name)) = text.split_once('/').filter(|(_, name)| !name.is_empty()) else {
        bail!("expected KIND/NAME, such as deployment/web, and not {text:?}");
    };
    let word = word.split('.').next().unwrap_or(word).to_lowercase();
    let is_named = |row: &table::ResourceRow| {
        row.name == word
            || row.attributes.list("singularName").chain(row.attributes.list("shortNames")).any(|name| name == word)
    };
    let kind = table::resources().find(is_named).and_then(|row| SUBJECTS.iter().find(|kind| kind.name == row.kind));
    let known = || SUBJECTS.iter().map(|kind| kind.name.to_lowercase()).collect::<Vec<_>>().join(", ");
    Ok((kind.with_context(|| format!("cannot explain a {word:?}; the kinds are {}", known()))?, name.into()))
}

impl Snapshot {
    fn answer(&self, subject: Option<&(&Kind, String)>, namespace: &str) -> Result<Finding> {
        let mut finding = match subject {
            Some((kind, name)) => {
                let all =
                    self.of_kind(kind.name).with_context(|| format!("you may not list {}", kind.resource.plural))?;
                let place = if kind.is_namespaced { format!(" in the namespace {namespace}") } else { String::new() };
                let object = all.get(if kind.is_namespaced { namespace } else { "" }, name);
                self.explain(&object.with_context(|| format!("there is no {} named {name:?}{place}", kind.name))?)
            }
            None if namespace.is_empty() => self.survey(Finding::titled("cluster", ""), |_| true),
            None => {
                let whole = Finding::titled("Namespace", namespace);
                self.survey(whole, |object| object.namespace() == namespace || object.raw()["kind"] == "Node")
            }
        };
        finding.notes.extend(
            (!self.hidden.is_empty())
                .then(|| format!("this leaves out {}, which you may not list", self.hidden.join(", "))),
        );
        Ok(finding)
    }

    fn explain(&self, object: &AnyObject) -> Finding {
        match object.raw()["kind"].str() {
            _ if object.is_terminating() => self.deletion(object),
            "Pod" => self.pod(object.cast()),
            "Job" => self.job(object.cast()),
            "CronJob" => self.cron_job(object.cast()),
            "Service" => self.service(object.cast()),
            "Ingress" => self.ingress(object.cast()),
            "PersistentVolumeClaim" => self.claim(object.cast()),
            "Node" => self.node(object.cast()),
            "Namespace" => self.survey(Finding::of(object, ""), |inside| inside.namespace() == object.name()),
            _ => self.served_workload(object),
        }
    }

    /// Explains each object that no other here controls.
    fn survey(&self, mut whole: Finding, is_included: impl Fn(&AnyObject) -> bool) -> Finding {
        let is_top = |object: &AnyObject| match object.controller() {
            _ if object.raw()["kind"] == "Namespace" => object.is_terminating(),
            Some(owner) => {
                self.of_kind(owner.kind()).is_none_or(|all| all.get(object.namespace(), owner.name()).is_none())
            }
            None => true,
        };
        let objects = SUBJECTS.iter().filter_map(|kind| self.of_kind(kind.name)).flat_map(|all| all.list());
        whole.children = objects
            .filter(|object| is_included(object) && is_top(object))
            .map(|object| self.explain(&object))
            .collect();
        // Services are listed in their own right.
        whole.children.iter_mut().for_each(|child| child.children.retain(|part| part.kind != "Service"));
        whole.is_survey = true;
        whole
    }
}
