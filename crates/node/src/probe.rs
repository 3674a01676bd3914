//! Carries out probes and lifecycle hooks.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{BufMut, Bytes};
use http::header::{ACCEPT, CONNECTION, CONTENT_TYPE, HOST, LOCATION, TE, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Uri};
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper_util::rt::{TokioExecutor, TokioIo};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use skeg_api::IntOrString;
use skeg_api::core::{Container, ExecAction, GRPCAction, HTTPGetAction, LifecycleHandler, Probe};
use skeg_client::Task;

use crate::dial;
use crate::launch::expand;

const MAX_OUTPUT: usize = 10 << 10;
const NOT_IN_PATHS: &AsciiSet = &CONTROLS.add(b' ');
const MAX_REDIRECTS: usize = 10;

/// A running container.
pub struct Target {
    pub sandbox: skeg_runtime::Pod,
    pub container: Container,
    pub id: skeg_api::Text,
    pub ip: IpAddr,
}

impl Target {
    pub async fn probe(&self, probe: &Probe) -> Result<()> {
        let seconds = probe.timeout_seconds().max(1).unsigned_abs();
        let check = async {
            match (probe.exec(), probe.http_get(), probe.tcp_socket(), probe.grpc()) {
                (Some(exec), ..) => self.exec(exec, true).await,
                (_, Some(get), ..) => match self.get(get, "kube-probe/1.34").await? {
                    200..400 => Ok(()),
                    status => bail!("HTTP probe failed with statuscode: {status}"),
                },
                (_, _, Some(tcp), _) => {
                    dial::tcp(&self.host(tcp.host()), port_number(&self.container, tcp.port())?).await.map(drop)
                }
                (.., Some(grpc)) => self.grpc(grpc).await,
                _ => bail!("the probe has no handler"),
            }
        };
        // Dropping the check kills its command or closes its connection.
        let outcome = tokio::time::timeout(Duration::from_secs(seconds), check).await;
        outcome.map_err(|_| anyhow!("timed out after {seconds}s"))?
    }

    pub async fn hook(&self, handler: &LifecycleHandler) -> Result<()> {
        match (handler.exec(), handler.http_get(), handler.sleep()) {
            (Some(exec), ..) => self.exec(exec, false).await,
            // As upstream, any answer at all counts as delivery.
            (_, Some(get), _) => self.get(get, "kube-lifecycle/1.34").await.map(drop),
            (.., Some(sleep)) => {
                tokio::time::sleep(Duration::from_secs(sleep.seconds().unsigned_abs())).await;
                Ok(())
            }
            _ => bail!("a hook must be exec, httpGet or sleep"),
        }
    }

    fn host(&self, named: &str) -> String {
        if named.is_empty() { self.ip.to_string() } else { named.to_owned() }
    }

    async fn exec(&self, action: &ExecAction, expands: bool) -> Result<()> {
        let literal = |name: &str| self.container.env().iter().rfind(|var| var.name() == name).map(|var| var.value());
        let args = action.command().iter().map(|arg| if expands { expand(arg, literal) } else { arg.to_owned() });
        let (command, streams) = self.sandbox.exec(&self.id, args.collect(), false, false).await?;
        let output = parking_lot::Mutex::new(Vec::new());
        let keep = |bytes: &[u8]| {
            let mut output = output.lock();
            let room = MAX_OUTPUT - output.len();
            output.extend(bytes.iter().take(room));
        };
        let (stdout, stderr) = (&streams.stdout, streams.stderr.as_ref().context("the command has no error stream")?);
        let collect = async |stream: &skeg_runtime::Stream| {
            let mut chunk = vec![0; MAX_OUTPUT];
            while let Ok(count @ 1..) = stream.read(&mut chunk).await {
                keep(&chunk[..count]);
            }
            std::future::pending::<Result<i32>>().await
        };
        // The streams may stay open after the exit, held by something that the command left running.
        let code = tokio::select! { code = command.exit_code() => code, never = collect(stdout) => never, never = collect(stderr) => never }?;
        for stream in [stdout, stderr].into_iter().filter(|_| code != 0) {
            let mut chunk = vec![0; MAX_OUTPUT];
            let count = stream.read_now(&mut chunk);
            keep(&chunk[..count]);
        }
        let output = String::from_utf8_lossy(&output.lock()).trim_end().to_owned();
        ensure!(code == 0, if output.is_empty() { format!("the command exited with {code}") } else { output });
        Ok(())
    }

    /// The final status. Redirects are followed while they stay on the host.
    async fn get(&self, action: &HTTPGetAction, agent: &'static str) -> Result<u16> {
        let host = self.host(action.host());
        let authority = dial::authority(&host, port_number(&self.container, action.port())?);
        let path = utf8_percent_encode(action.path().trim_start_matches('/'), NOT_IN_PATHS).to_string();
        let scheme = if action.scheme() == "HTTPS" { "https" } else { "http" };
        let mut url: Uri = format!("{scheme}://{authority}/{path}").parse().context("the path is not valid")?;
        let mut headers = HeaderMap::new();
        for header in action.http_headers() {
            headers.append(HeaderName::try_from(header.name())?, HeaderValue::try_from(header.value())?);
        }
        for (name, value) in [(USER_AGENT, agent), (ACCEPT, "*/*"), (CONNECTION, "close")] {
            if headers.entry(&name).or_insert(HeaderValue::from_static(value)).is_empty() {
                headers.remove(name);
            }
        }
        for _ in 0..MAX_REDIRECTS {
            let (status, location) =
                fetch(&host, &url, headers.clone()).await.with_context(|| format!("Get \"{url}\""))?;
            let Some(next) = location.and_then(|location| resolve(&url, &location)) else { return Ok(status) };
            if next.host() != url.host() {
                return Ok(status);
            }
            url = next;
        }
        bail!("stopped after {MAX_REDIRECTS} redirects")
    }

    /// Calls `grpc.health.v1.Health/Check`. Both of its messages have one field, so they are written out here.
    async fn grpc(&self, action: &GRPCAction) -> Result<()> {
        let (host, port) = (self.ip.to_string(), u16::try_from(action.port())?);
        let io = TokioIo::new(dial::tcp(&host, port).await?);
        let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), io).await?;
        let _connection = Task::spawn(async move { drop(connection.await) });
        let service = action.service().unwrap_or_default();
        let mut message = vec![0x0a];
        let mut length = service.len();
        while length >= 0x80 {
            message.push(length as u8 | 0x80);
            length >>= 7;
        }
        message.push(length as u8);
        message.extend(service.bytes());
        let mut frame = vec![0];
        frame.put_u32(message.len() as u32);
        frame.extend(message);
        let request = Request::post(format!("http://{}/grpc.health.v1.Health/Check", dial::authority(&host, port)))
            .header(CONTENT_TYPE, "application/grpc")
            .header(TE, "trailers")
            .header(USER_AGENT, "kube-probe/1.34")
            .body(Full::new(Bytes::from(frame)))?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, MAX_OUTPUT).collect().await.map_err(|error| anyhow!(error))?;
        let ending = body.trailers().unwrap_or(&head.headers);
        let field = |name: &str| ending.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        ensure!(
            field("grpc-status") == "0",
            "health rpc probe failed: code {} {}",
            field("grpc-status"),
            field("grpc-message")
        );
        match body.to_bytes().get(5..) {
            Some([0x08, 1, ..]) => Ok(()),
            Some([0x08, 2, ..]) => bail!("service unhealthy (responded with \"NOT_SERVING\")"),
            _ => bail!("service unhealthy (responded with \"UNKNOWN\")"),
        }
    }
}

/// The status, and where a redirect leads.
async fn fetch(host: &str, url: &Uri, mut headers: HeaderMap) -> Result<(u16, Option<String>)> {
    let tls = url.scheme_str() == Some("https");
    let io = dial::connect(host, url.port_u16().unwrap_or(if tls { 443 } else { 80 }), tls).await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(io)).await?;
    let _connection = Task::spawn(async move { drop(connection.await) });
    headers.entry(HOST).or_insert(url.authority().map_or("", |authority| authority.as_str()).try_into()?);
    let mut request =
        Request::get(url.path_and_query().map_or("/", |path| path.as_str())).body(Empty::<Bytes>::new())?;
    *request.headers_mut() = headers;
    let (head, body) = sender.send_request(request).await?.into_parts();
    // Read, so that the server is not cut off mid-reply. Only the status is judged.
    drop(Limited::new(body, MAX_OUTPUT).collect().await);
    let location = head.headers.get(LOCATION).filter(|_| head.status.is_redirection());
    Ok((head.status.as_u16(), location.and_then(|value| value.to_str().ok()).map(str::to_owned)))
}

fn resolve(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let full = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        _ => format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0),
    };
    full.parse().ok()
}

fn port_number(container: &Container, port: Option<IntOrString>) -> Result<u16> {
    let number = match port.context("no port is given")? {
        IntOrString::Int(number) => number,
        IntOrString::Str(name) => {
            let named = container.ports().iter().find(|port| port.name() == name).map(|port| port.container_port());
            named.or(name.parse().ok()).with_context(|| format!("the container has no port named {name:?}"))?
        }
    };
    u16::try_from(number).with_context(|| format!("{number} is not a port"))
}
