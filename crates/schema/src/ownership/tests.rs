use proptest::prelude::*;
use skeg_api::value;

use super::*;
use crate::{builtin, testing, zero};

fn with_writer<T>(manager: &str, write: impl FnOnce(&Writer) -> T) -> T {
    let shape = builtin::named("core.v1.Pod");
    let (blank, ignored) = (zero(&shape), FieldSet::of_paths(["status"]));
    write(&Writer {
        manager,
        api_version: "v1",
        subresource: "",
        now: Time::UNIX_EPOCH,
        shape: &shape,
        blank: &blank,
        ignored: &ignored,
    })
}

fn apply(manager: &str, live: &Value, spec: Value, force: bool) -> Result<Value, ApplyError> {
    with_writer(manager, |writer| writer.apply(live, &value!({"metadata": {"name": "x"}, "spec": spec}), force))
}

fn names(pod: &Value) -> String {
    pod["spec"]["containers"].items().iter().map(|container| container["name"].str()).collect()
}

fn containers(names: &str) -> Value {
    value!({"containers": names.chars().map(|name| value!({"name": name.to_string()})).collect::<Value>()})
}

#[test]
fn a_create_owns_what_it_sets() {
    let mut pod = value!({"metadata": {"name": "x", "labels": {"a": "b"}}, "spec": containers("a"), "status": {"phase": "Running"}});
    with_writer("me", |writer| writer.update(&Value::Null, &mut pod));
    let wanted = value!({
        "f:metadata": {"f:labels": {".": {}, "f:a": {}}},
        "f:spec": {"f:containers": {"k:{\"name\":\"a\"}": {".": {}, "f:name": {}}}},
    });
    assert_eq!(pod["metadata"]["managedFields"][0]["fieldsV1"], wanted);
}

#[test]
fn a_conflict_names_the_owner_and_force_takes_the_field() {
    let image = |image: &str| value!({"containers": [{"name": "a", "image": image}]});
    let live = apply("one", &Value::Null, image("old"), false).unwrap();
    let conflict = Conflict { manager: "\"one\"".into(), path: ".spec.containers[name=\"a\"].image".into() };
    assert_eq!(apply("two", &live, image("new"), false), Err(ApplyError::Conflicts(vec![conflict])));
    let forced = apply("two", &live, image("new"), true).unwrap();
    assert_eq!(apply("one", &forced, containers("a"), false).unwrap()["spec"]["containers"][0]["image"], "new");
}

#[test]
fn an_item_goes_when_its_last_owner_drops_it() {
    let live = apply("one", &Value::Null, containers("ab"), false).unwrap();
    let live = apply("two", &live, containers("bc"), false).unwrap();
    assert_eq!(names(&live), "abc");
    let live = apply("one", &live, containers("d"), false).unwrap();
    assert_eq!(names(&live), "bcd");
    assert_eq!(names(&apply("two", &live, value!({}), false).unwrap()), "d");
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn only_a_managers_last_apply_counts(first in any::<u64>(), second in any::<u64>()) {
        let [first, second] = [first, second].map(|seed| testing::sample(&builtin::named("core.v1.PodSpec"), seed));
        let direct = apply("one", &Value::Null, second.clone(), false).unwrap();
        let earlier = apply("one", &Value::Null, first, false).unwrap();
        let later = apply("one", &earlier, second.clone(), false).unwrap();
        let shape = builtin::named("core.v1.Pod");
        let settled = |pod: &Value| crate::conform(pod, &shape, &Value::Null).unwrap().value;
        prop_assert_eq!(settled(&later), settled(&direct));
        prop_assert_eq!(apply("one", &later, second, false).unwrap(), later);
    }

    #[test]
    fn a_forced_apply_leaves_nothing_to_conflict(first in any::<u64>(), second in any::<u64>()) {
        let [first, second] = [first, second].map(|seed| testing::sample(&builtin::named("core.v1.PodSpec"), seed));
        let live = apply("one", &Value::Null, first, false).unwrap();
        let forced = apply("two", &live, second.clone(), true).unwrap();
        prop_assert_eq!(&apply("three", &forced, second, false).unwrap()["spec"], &forced["spec"]);
    }
}
