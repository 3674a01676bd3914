//! How far and how fast an autoscaler may follow what its metrics ask for.

use skeg_api::{
    Time,
    autoscaling::{HPAScalingRules, HorizontalPodAutoscalerSpec},
};

use crate::shared::after;

const DOWNSCALE_WINDOW_SECONDS: i64 = 300;
/// The longest window or period that validation lets through.
const MEMORY_SECONDS: i64 = 3600;

#[derive(Default)]
pub struct Past {
    proposals: Vec<(Time, i64)>,
    /// Replicas added, or removed if negative.
    changes: Vec<(Time, i64)>,
}

pub struct Step {
    pub replicas: i64,
    /// The reason and message of a window that held it back.
    pub stabilized: Option<(&'static str, &'static str)>,
    /// The same for a bound or a rate.
    pub limited: Option<(&'static str, &'static str)>,
}

impl Past {
    pub fn record_change(&mut self, now: Time, change: i64) {
        self.changes.push((now, change));
    }

    pub fn step(&mut self, spec: &HorizontalPodAutoscalerSpec, now: Time, current: i64, proposed: i64) -> Step {
        // With no past, as after a restart, the present size stands in for it.
        if self.proposals.is_empty() {
            self.proposals.push((now, current));
        }
        [&mut self.proposals, &mut self.changes]
            .iter_mut()
            .for_each(|all| all.retain(|(at, _)| after(*at, MEMORY_SECONDS) > now));
        let behavior = spec.behavior();
        let (up, down) = (behavior.and_then(|rules| rules.scale_up()), behavior.and_then(|rules| rules.scale_down()));
        let within = |rules: Option<&HPAScalingRules>, default| {
            let seconds = rules.and_then(HPAScalingRules::stabilization_window_seconds).unwrap_or(default);
            self.proposals.iter().filter(move |(at, _)| after(*at, seconds) > now).map(|(_, replicas)| *replicas)
        };
        let stable = current.clamp(
            within(up, 0).fold(proposed, Ord::min),
            within(down, DOWNSCALE_WINDOW_SECONDS).fold(proposed, Ord::max),
        );
        self.proposals.push((now, proposed));
        let stabilized = match stable.cmp(&proposed) {
            std::cmp::Ordering::Less => Some((
                "ScaleUpStabilized",
                "recent recommendations were lower than current one, applying the lowest recent recommendation",
            )),
            std::cmp::Ordering::Greater => Some((
                "ScaleDownStabilized",
                "recent recommendations were higher than current one, applying the highest recent recommendation",
            )),
            std::cmp::Ordering::Equal => None,
        };

        let fastest_up = up.map_or((2 * current).max(4), |rules| self.reach(rules, now, current, 1));
        let fastest_down = down.map_or(0, |rules| self.reach(rules, now, current, -1));
        let (least, most) = (spec.min_replicas().unwrap_or(1), spec.max_replicas());
        let (replicas, limited) = match stable {
            _ if stable > fastest_up && fastest_up < most => (
                fastest_up,
                Some(("ScaleUpLimit", "the desired replica count is increasing faster than the maximum scale rate")),
            ),
            _ if stable > most => {
                (most, Some(("TooManyReplicas", "the desired replica count is more than the maximum replica count")))
            }
            _ if stable < fastest_down && fastest_down > least => (
                fastest_down,
                Some(("ScaleDownLimit", "the desired replica count is decreasing faster than the maximum scale rate")),
            ),
            _ if stable < least => {
                (least, Some(("TooFewReplicas", "the desired replica count is less than the minimum replica count")))
            }
            _ => (stable, None),
        };
        Step { replicas, stabilized, limited }
    }

    /// The farthest size that the policies allow in this direction, which is 1 or -1.
    fn reach(&self, rules: &HPAScalingRules, now: Time, current: i64, direction: i64) -> i64 {
        let distances = rules.policies().iter().map(|policy| {
            let recent = self.changes.iter().filter(|(at, _)| after(*at, policy.period_seconds()) > now);
            let start = current - recent.map(|(_, change)| change).sum::<i64>();
            let allowed =
                if policy.r#type() == "Percent" { (start * policy.value() + 99) / 100 } else { policy.value() };
            (allowed + (start - current) * direction).max(0)
        });
        let distance = match rules.select_policy() {
            Some("Disabled") => None,
            Some("Min") => distances.min(),
            _ => distances.max(),
        };
        current + distance.unwrap_or(0) * direction
    }
}

#[cfg(test)]
mod tests {
    use skeg_api::{Value, value};

    use super::*;

    /// The size after each step, when the metrics ask for `proposed` at each of these times.
    fn sizes<const N: usize>(behavior: Value, mut current: i64, proposed: i64, seconds: [i64; N]) -> [i64; N] {
        let (spec, mut past) = (value!({"maxReplicas": 100, "behavior": behavior}).into(), Past::default());
        seconds.map(|second| {
            let now = after(Time::UNIX_EPOCH, second);
            let replicas = past.step(&spec, now, current, proposed).replicas;
            past.record_change(now, replicas - current);
            current = replicas;
            current
        })
    }

    #[test]
    fn by_default_it_doubles_at_most_and_shrinks_after_five_minutes() {
        assert_eq!(sizes(Value::Null, 1, 10, [0, 15, 30]), [4, 8, 10]);
        assert_eq!(sizes(Value::Null, 10, 2, [0, 299, 300]), [10, 10, 2]);
    }

    #[test]
    fn policies_bound_the_change_in_each_period() {
        let policies = value!([{"type": "Pods", "value": 4, "periodSeconds": 60}, {"type": "Percent", "value": 10, "periodSeconds": 60}]);
        let behavior = value!({"scaleDown": {"stabilizationWindowSeconds": 0, "policies": policies}});
        assert_eq!(sizes(behavior, 80, 10, [0, 15, 60]), [72, 72, 64]);
    }
}
