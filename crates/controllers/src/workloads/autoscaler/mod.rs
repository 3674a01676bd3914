//! HorizontalPodAutoscalers: sizing anything that has a `scale` subresource by its metrics.

mod behavior;
mod metrics;

use behavior::Past;
use metrics::{Proposal, Target, source_field};
use skeg_api::{
    Object, Request, Selector, Time, Verb,
    autoscaling::{HPAScalingRules, HorizontalPodAutoscaler, HorizontalPodAutoscalerStatus},
    autoscaling_v1::Scale,
    core::Pod,
    value,
};
use skeg_client::{Cache, Change, Context, Driver, Key, Plan};

use crate::shared::{
    Memory, after,
    catalog::{Kinds, Librarian},
    conditions::Condition,
};

const PERIOD_SECONDS: i64 = 15;
const DEFAULT_TOLERANCE: f64 = 0.1;

pub fn run(context: &Context, librarian: &mut Librarian) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "horizontal-pod-autoscaler");
    let autoscalers = driver.watch(|change: Change<HorizontalPodAutoscaler>, queue| {
        queue.extend(change.latest().filter(|_| change.alters(|autoscaler| autoscaler.spec())).map(Key::of));
    });
    let pods: Cache<Pod> = driver.consult();
    librarian.requeue_on_refresh(&autoscalers, driver.queue());
    let (catalog, memory) = (librarian.catalog.clone(), Memory::<Past>::default());
    driver.run(move |key, plan| {
        let mut past = memory.recall(key).unwrap_or_default();
        let (Some(autoscaler), Some(kinds)) = (autoscalers.at(key), catalog.kinds()) else { return };
        let status = autoscaler.status().clone().with_observed_generation(autoscaler.meta().generation());
        let mut round = Round { autoscaler: &autoscaler, kinds: &kinds, pods: &pods, status, now: plan.now };
        round.decide(plan, &mut past);
        plan.regardless().set_status(&autoscaler, round.status);
        plan.wake_at(after(plan.now, PERIOD_SECONDS));
        memory.keep(key, past);
    })
}

struct Round<'a> {
    autoscaler: &'a HorizontalPodAutoscaler,
    kinds: &'a Kinds,
    pods: &'a Cache<Pod>,
    status: HorizontalPodAutoscalerStatus,
    now: Time,
}

impl Round<'_> {
    fn say(&mut self, kind: &str, holds: bool, reason: &str, message: &str) {
        Condition::new(kind, holds, reason, message).set(&mut self.status, self.now);
    }

    fn fail<T>(&mut self, plan: &mut Plan, kind: &str, reason: &str, message: &str) -> Option<T> {
        plan.warn(self.autoscaler, reason, message);
        self.say(kind, false, reason, message);
        None
    }

    fn decide(&mut self, plan: &mut Plan, past: &mut Past) -> Option<()> {
        let (autoscaler, spec) = (self.autoscaler, self.autoscaler.spec());
        let target = spec.scale_target_ref();
        let unreadable = |why: &str| format!("the HPA controller was unable to get the target's current scale: {why}");
        let Some(kind) = self.kinds.of(target.api_version(), target.kind()) else {
            return self.fail(
                plan,
                "AbleToScale",
                "FailedGetScale",
                &unreadable(&format!("no matches for kind {:?}", target.kind())),
            );
        };
        let request = |verb| {
            Request::new(verb, kind.resource.clone(), autoscaler.namespace(), target.name()).subresource("scale")
        };
        let mut scale: Scale = match plan.read(request(Verb::Get))? {
            Ok(scale) => scale.into(),
            Err(error) => return self.fail(plan, "AbleToScale", "FailedGetScale", &unreadable(&error.message)),
        };
        let (current, least) = (scale.spec().replicas(), spec.min_replicas().unwrap_or(1));
        self.status.set_current_replicas(current);
        self.say(
            "AbleToScale",
            true,
            "SucceededGetScale",
            "the HPA controller was able to get the target's current scale",
        );
        let (desired, why) = if current == 0 && least > 0 {
            self.say(
                "ScalingActive",
                false,
                "ScalingDisabled",
                "scaling is disabled since the replica count of the target is zero",
            );
            (0, String::new())
        } else if current > spec.max_replicas() {
            (spec.max_replicas(), "Current number of replicas above Spec.MaxReplicas".into())
        } else if current < least {
            (least, "Current number of replicas below Spec.MinReplicas".into())
        } else {
            let Proposal { replicas, description, .. } = self.consult_metrics(plan, &scale)?;
            let step = past.step(spec, self.now, current, replicas);
            let (reason, message) =
                step.stabilized.unwrap_or(("ReadyForNewScale", "recommended size matches current size"));
            self.say("AbleToScale", true, reason, message);
            let (reason, message) =
                step.limited.unwrap_or(("DesiredWithinRange", "the desired count is within the acceptable range"));
            self.say("ScalingLimited", step.limited.is_some(), reason, message);
            (
                step.replicas,
                if step.replicas > current {
                    format!("{description} above target")
                } else {
                    "All metrics below target".into()
                },
            )
        };
        self.status.set_desired_replicas(desired);
        if desired != current {
            let (uid, message) = (scale.uid().to_owned(), format!("New size: {desired}; reason: {why}"));
            scale.spec_mut().set_replicas(desired);
            let rescale = plan.send(request(Verb::Update(scale.into())), &uid);
            rescale.noting(autoscaler, "SuccessfulRescale", &message).or_warn(autoscaler, "FailedRescale", message);
            past.record_change(self.now, desired - current);
            self.status.set_last_scale_time(self.now);
            self.say(
                "AbleToScale",
                true,
                "SucceededRescale",
                &format!("the HPA controller was able to update the target scale to {desired}"),
            );
        }
        Some(())
    }

    /// The largest proposal. A metric that cannot be read might have asked for more, so it forbids scaling down.
    fn consult_metrics(&mut self, plan: &mut Plan, scale: &Scale) -> Option<Proposal> {
        let (spec, namespace, replicas) =
            (self.autoscaler.spec(), self.autoscaler.namespace(), scale.spec().replicas());
        let Some(selector) = scale.status().selector().parse::<Selector>().ok().filter(|selector| !selector.is_empty())
        else {
            return self.fail(plan, "ScalingActive", "InvalidSelector", "the HPA target's scale is missing a selector");
        };
        let tolerance = |rules: Option<&HPAScalingRules>| {
            rules.and_then(HPAScalingRules::tolerance).map_or(DEFAULT_TOLERANCE, |set| set.as_float())
        };
        let behavior = spec.behavior().cloned().unwrap_or_default();
        let tolerated = 1.0 - tolerance(behavior.scale_down())..=1.0 + tolerance(behavior.scale_up());
        let pods = &self.pods.select(namespace, &selector);
        let target = Target { namespace, selector: &selector, pods, replicas, tolerated, kinds: self.kinds };
        let answers: Vec<_> = spec.metrics().iter().map(|metric| target.propose(plan, metric)).collect();

        let (mut statuses, mut best, mut failure) = (Vec::new(), None::<Proposal>, None);
        for (metric, answer) in spec.metrics().iter().zip(answers) {
            match answer? {
                Ok(proposal) => {
                    let (mut status, field) = (metric.raw().clone(), source_field(metric));
                    status[&*field].remove("target");
                    status[&*field].set("current", &proposal.current);
                    statuses.push(status);
                    best = best.filter(|best| best.replicas >= proposal.replicas).or(Some(proposal));
                }
                Err(problem) => {
                    statuses.push(value!({"type": ""}));
                    failure = failure.or(Some((format!("FailedGet{}Metric", metric.r#type()), problem)));
                }
            }
        }
        self.status.set_current_metrics(statuses);
        if let Some((reason, problem)) = failure.filter(|_| best.as_ref().is_none_or(|best| best.replicas < replicas)) {
            return self.fail(
                plan,
                "ScalingActive",
                &reason,
                &format!("the HPA was unable to compute the replica count: {problem}"),
            );
        }
        let message =
            format!("the HPA was able to successfully calculate a replica count from {}", best.as_ref()?.description);
        self.say("ScalingActive", true, "ValidMetricFound", &message);
        best
    }
}
