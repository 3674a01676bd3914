use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use skeg_api::core::ContainerStatus;
use skeg_api::{ApiError, ApiResult, Object, Time};
use skeg_node::{ID_PREFIX, Snapshot, statuses};
use skeg_runtime::logs::{LogReader, Options};
use skeg_runtime::{Growth, blocking};

use crate::web::{self, Query, Request, Response};
use crate::wire::websocket;

const PROTOCOLS: [&str; 3] = ["", "binary.k8s.io", "base64.binary.k8s.io"];

pub fn waiting_to_start(container: &str, pod: &str, why: &str) -> ApiError {
    ApiError::bad_request(format_args!("container {container:?} in pod {pod:?} is waiting to start: {why}"))
}

/// The ID of the run whose log is meant.
fn run_id<'a>(status: &'a ContainerStatus, pod: &str, previous: bool) -> ApiResult<&'a str> {
    let (name, last) = (status.name(), status.last_state().terminated().map(|ended| ended.container_id()));
    let id = match status.state().waiting() {
        _ if previous => last.ok_or_else(|| {
            ApiError::bad_request(format_args!("previous terminated container {name:?} in pod {pod:?} not found"))
        })?,
        Some(waiting) => last.ok_or_else(|| match waiting.reason() {
            "ErrImagePull" => waiting_to_start(name, pod, "image can't be pulled"),
            "ImagePullBackOff" => waiting_to_start(name, pod, "trying and failing to pull image"),
            reason => waiting_to_start(name, pod, reason),
        })?,
        None => status.container_id(),
    };
    Ok(id.trim_start_matches(ID_PREFIX))
}

fn options(query: &Query) -> ApiResult<Options> {
    let ago = |seconds: i64| Time::from_second(Time::now().as_second().saturating_sub(seconds).max(0)).ok();
    Ok(Options {
        tail_lines: query.parsed("tailLines")?,
        since: query.parsed("sinceTime")?.or(query.parsed("sinceSeconds")?.and_then(ago)),
        limit_bytes: query.parsed("limitBytes")?,
        timestamps: query.flag("timestamps"),
    })
}

pub async fn serve(
    snapshot: ApiResult<Snapshot>,
    container: &str,
    query: &Query,
    mut request: Request,
) -> ApiResult<Response> {
    let Snapshot { pod, runs, sandbox } = snapshot?;
    let status = statuses(pod.status()).find(|status| status.name() == container);
    let status = status.ok_or_else(|| waiting_to_start(container, pod.name(), "ContainerCreating"))?;
    let id = run_id(status, pod.name(), query.flag("previous"))?;
    let run = runs.iter().find(|run| run.identity.id == id);
    let run = run.ok_or_else(|| {
        ApiError::bad_request(format_args!("container {container:?} in pod {:?} is terminated", pod.name()))
    })?;
    // Subscribed before the first read, so that nothing written in between goes unnoticed.
    let growth = if query.flag("follow") { sandbox.follow(id).await } else { None };
    let (path, options) = (run.identity.log.clone(), options(query)?);
    let chunks = chunks(blocking(move || LogReader::open(&path, options)).await.map_err(web::internal)?, growth);
    if !websocket::is_requested(&request) {
        return Ok(web::reply("text/plain", web::streamed(chunks)));
    }
    let chunks = chunks.filter_map(|chunk| async { chunk.inspect_err(|error| tracing::warn!("{error:#}")).ok() });
    websocket::accept(&mut request, &PROTOCOLS, async move |socket, protocol| {
        websocket::carry_output(socket, protocol, chunks).await
    })
}

fn chunks(reader: LogReader, growth: Option<Growth>) -> impl Stream<Item = anyhow::Result<Bytes>> + Send {
    futures_util::stream::try_unfold((reader, growth), |(mut reader, mut growth)| async move {
        loop {
            let chunk;
            (chunk, reader) = blocking(move || Ok((reader.read()?, reader))).await?;
            if !chunk.is_empty() {
                return Ok(Some((chunk.into(), (reader, growth))));
            }
            let Some(news) = growth.as_mut().filter(|_| !reader.is_spent()) else { return Ok(None) };
            if !news.wait().await {
                growth = None;
            }
        }
    })
}
