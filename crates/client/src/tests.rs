use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::BoxFuture, stream};
use parking_lot::Mutex;
use skeg_api::{
    Api, ApiError, ApiResult, Object, Options, Reason, Request, Resource, Time, Value, Verb, WatchEvent, WatchStream,
    core::{ConfigMap, Pod, Service},
    value,
};
use tokio::time::sleep;

use crate::*;

/// Stores what is created, and shows it to watchers a second late.
#[derive(Default)]
struct Laggard {
    objects: Arc<Mutex<Vec<Value>>>,
    writes: Mutex<Vec<Verb>>,
    /// The reply to every write, if not the object. Only a refusal keeps it from being stored.
    error: Option<ApiError>,
}

impl Api for Laggard {
    fn call(&self, request: Request) -> BoxFuture<'_, ApiResult<Value>> {
        let mut objects = self.objects.lock();
        let reply = match request.verb {
            Verb::List => Ok(value!({"metadata": {"resourceVersion": objects.len().to_string()}, "items": *objects})),
            Verb::Get => Ok(objects.iter().find(|object| object["metadata"]["name"] == *request.name).unwrap().clone()),
            write => {
                self.writes.lock().push(write.clone());
                let Verb::Create(mut object) = write else { return Box::pin(async { Ok(Value::Null) }) };
                object["metadata"].set("resourceVersion", (objects.len() + 1).to_string());
                objects.extend(self.error.as_ref().is_none_or(|error| error.code >= 500).then(|| object.clone()));
                self.error.clone().map_or(Ok(object), Err)
            }
        };
        Box::pin(async { reply })
    }

    fn watch(&self, request: Request) -> BoxFuture<'_, ApiResult<WatchStream>> {
        let (objects, seen) = (self.objects.clone(), request.options.resource_version.parse::<usize>().unwrap());
        let events = stream::unfold((objects, seen), |(objects, seen)| async move {
            loop {
                sleep(Duration::from_secs(1)).await;
                let next = objects.lock().get(seen).cloned();
                if let Some(object) = next {
                    return Some((Ok(WatchEvent::Added(object)), (objects, seen + 1)));
                }
            }
        });
        Box::pin(async { Ok(events.boxed()) })
    }

    fn get_path<'a>(&'a self, _: &'a str) -> BoxFuture<'a, ApiResult<Value>> {
        Box::pin(async { Err(ApiError::new(Reason::NotFound, "no such path")) })
    }
}

fn start(error: Option<ApiError>) -> (Arc<Laggard>, Context) {
    let api = Arc::new(Laggard { error, ..Laggard::default() });
    (api.clone(), Context::seeded(Client::new(api), Clock::starting_at(Time::UNIX_EPOCH), 0))
}

/// How many creations a controller that wants three objects sends in this time.
async fn creations(error: Option<ApiError>, time: Duration) -> usize {
    let (api, context) = start(error);
    let mut driver = Driver::new(&context, "test");
    let maps = driver.watch(|_: Change<ConfigMap>, queue| queue.push(Key::default()));
    driver.queue().push(Key::default());
    let _running = Task::spawn(driver.run(move |_, plan| {
        for _ in maps.len()..3 {
            let name = plan.random.u64(..).to_string();
            plan.create(ConfigMap::named("a", &name));
        }
    }));
    sleep(time).await;
    api.writes.lock().len()
}

#[tokio::test(start_paused = true)]
async fn a_key_waits_to_see_its_own_writes_even_if_their_replies_are_lost() {
    assert_eq!(creations(None, Duration::from_secs(60)).await, 3);
    assert_eq!(creations(Some(ApiError::unavailable("lost")), Duration::from_secs(60)).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_costs_one_write_for_each_doubling_of_the_wait() {
    // At 0, 5, 15, 35 and 75 ms.
    assert_eq!(creations(Some(ApiError::new(Reason::Forbidden, "no")), Duration::from_millis(100)).await, 5);
}

#[tokio::test(start_paused = true)]
async fn repeated_events_become_one_whose_writes_are_bounded() {
    let (api, context) = start(None);
    (0..100).for_each(|_| context.recorder.warning(&Pod::named("a", "web"), "Failed", "again"));
    sleep(Duration::from_secs(301)).await;
    context.recorder.warning(&Pod::named("a", "web"), "Failed", "again");
    sleep(Duration::from_secs(1)).await;
    let writes = api.writes.lock();
    assert_eq!((api.objects.lock().len(), writes.len()), (1, 26));
    assert!(matches!(writes.last(), Some(Verb::Patch(_, patch)) if patch["count"].int() == 101));
}

#[test]
fn selectors_are_looked_up_in_both_directions() {
    let pod = |namespace, name, tier| {
        Pod::from(value!({"metadata": {"namespace": namespace, "name": name, "labels": {"app": "web", "tier": tier}}}))
    };
    let pods = Cache::fixed([pod("a", "one", "front"), pod("a", "two", "back"), pod("b", "three", "front")]);
    let names = |selector: &str| -> Vec<String> {
        pods.select("a", &selector.parse().unwrap()).iter().map(|pod| pod.name().into()).collect()
    };
    assert_eq!([names("app=web,tier=front"), names("tier!=front")], [["one"], ["two"]]);

    let service = |name, selector| Service::named("a", name).with_spec(value!({"selector": selector}).into());
    let services =
        Cache::fixed([service("front", value!({"app": "web", "tier": "front"})), service("manual", Value::Null)]);
    assert_eq!(pods.list().iter().map(|pod| services.selecting(pod).len()).collect::<Vec<_>>(), [1, 0, 0]);
}

#[test]
fn names_and_selectors_stay_inside_their_part_of_the_url() {
    let options = Options { label_selector: "a=b&c".into(), ..Options::default() };
    let request = Request::new(Verb::Get, Pod::ID, "x", "../y?").options(options);
    assert_eq!(path_of(&request), "/api/v1/namespaces/x/pods/..%2Fy%3F?labelSelector=a%3Db%26c");
}

#[test]
fn a_kubeconfig_saved_on_windows_is_read_and_its_faults_are_named() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["missing", "config"].map(|name| folder.path().join(name));
    let text = "\u{feff}current-context: a\r\ncontexts: [{name: a, context: {cluster: c}}]\r\n\
                clusters: [{name: c, cluster: {server: 'https://c', certificate-authority: ca.pem}}]\r\n";
    std::fs::write(&paths[1], text).unwrap();
    let problem = |context| Kubeconfig::from_files(&paths, context).err().unwrap().to_string();
    assert_eq!(problem(Some("b")), r#"the kubeconfig has no context named "b""#);
    assert!(problem(None).contains(folder.path().join("ca.pem").to_str().unwrap()));
    std::fs::write(folder.path().join("ca.pem"), "no certificate").unwrap();
    assert_eq!(problem(None), "the certificate authority holds no PEM certificate");
}
