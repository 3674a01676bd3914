//! One repository on one registry or mirror, with the OCI distribution protocol's redirects and authentication.

use std::collections::HashMap;
use std::fmt;

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, LOCATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::manifest::{self, MAX_DOCUMENT_BYTES, MAX_INDEX_DEPTH, Manifest};
use super::transport::{PATIENCE, Transport, origin};
use super::{Credentials, Digest, Reference};

const MAX_REDIRECTS: usize = 10;

/// Marks a failure that trying again at once would not change.
#[derive(Debug)]
pub struct Refused(String);

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub struct Repository<'a> {
    transport: &'a Transport,
    /// The scheme, the host and any path before `/v2`.
    base: &'a str,
    name: &'a Reference,
    login: Option<&'a Credentials>,
    authorization: Mutex<Option<HeaderValue>>,
}

async fn read_document(response: Response<Incoming>) -> Result<Bytes> {
    let body = tokio::time::timeout(PATIENCE, Limited::new(response.into_body(), MAX_DOCUMENT_BYTES).collect()).await;
    Ok(body.context("the registry stopped sending")?.map_err(|error| anyhow!(error))?.to_bytes())
}

async fn expect_success(response: Response<Incoming>, url: &Uri) -> Result<Response<Incoming>> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let body =
        read_document(response).await.ok().and_then(|body| serde_json::from_slice::<serde_json::Value>(&body).ok());
    let detail: String = body.as_ref().and_then(|body| body["errors"][0]["message"].as_str()).unwrap_or("").into();
    let hint = match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "; check the image's name and the pod's imagePullSecrets",
        _ => "",
    };
    let message = format!("{}{} answered {status} {detail:.200}", origin(url), url.path()).trim_end().to_owned() + hint;
    if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
        bail!(message)
    } else {
        bail!(Refused(message))
    }
}

/// The scheme of a `WWW-Authenticate` header and its parameters.
fn parse_challenge(header: &str) -> (String, HashMap<String, &str>) {
    let (scheme, mut rest) = header.split_once(' ').unwrap_or((header, ""));
    let mut parameters = HashMap::new();
    while let Some((key, after)) = rest.split_once('=') {
        let (text, end) = after.strip_prefix('"').map_or((after, ','), |quoted| (quoted, '"'));
        let (value, tail) = text.split_once(end).unwrap_or((text, ""));
        parameters.insert(key.trim_matches([' ', ',']).to_ascii_lowercase(), value);
        rest = tail;
    }
    (scheme.to_ascii_lowercase(), parameters)
}

impl<'a> Repository<'a> {
    pub fn new(transport: &'a Transport, base: &'a str, name: &'a Reference, login: Option<&'a Credentials>) -> Self {
        Self { transport, base, name, login, authorization: Mutex::default() }
    }

    /// The digest that the name stands for, and this machine's manifest under it.
    pub async fn resolve(&self) -> Result<(Digest, Manifest)> {
        let bytes = read_document(self.get("manifests", &self.name.version).await?).await?;
        let digest = Digest::of(&bytes);
        self.name.digest.as_ref().map_or(Ok(()), |wanted| wanted.expect(&digest))?;
        let mut manifest = Manifest::parse(&bytes)?;
        for _ in 0..MAX_INDEX_DEPTH {
            if manifest.config.is_some() {
                return Ok((digest, manifest));
            }
            let entry = manifest.for_this_machine().map_err(|error| anyhow!(Refused(error.to_string())))?;
            manifest = Manifest::parse(&self.document("manifests", &entry.digest).await?)?;
        }
        bail!("the image's indexes are nested more than {MAX_INDEX_DEPTH} deep")
    }

    pub async fn document(&self, kind: &str, digest: &Digest) -> Result<Bytes> {
        let bytes = read_document(self.get(kind, digest.as_str()).await?).await?;
        digest.expect(&Digest::of(&bytes)).map(|()| bytes)
    }

    pub async fn get(&self, kind: &str, version: &str) -> Result<Response<Incoming>> {
        let first: Uri = format!("{}/v2/{}/{kind}/{version}", self.base, self.name.repository).parse()?;
        let (mut url, mut authenticated) = (first.clone(), false);
        for _ in 0..MAX_REDIRECTS {
            let at_home = origin(&url) == origin(&first);
            let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(manifest::ACCEPT))]);
            headers.extend(self.authorization.lock().clone().filter(|_| at_home).map(|value| (AUTHORIZATION, value)));
            let response = self.transport.get(&url, headers).await?;
            let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            if let Some(location) = header(LOCATION).filter(|_| response.status().is_redirection()) {
                let prefix = if location.starts_with('/') { origin(&url) } else { String::new() };
                url = format!("{prefix}{location}").parse().context("following a redirect")?;
            } else if let Some(challenge) = header(WWW_AUTHENTICATE)
                && response.status() == StatusCode::UNAUTHORIZED
                && at_home
                && !authenticated
            {
                *self.authorization.lock() = self.answer(challenge).await.context("failed to authorize")?;
                authenticated = true;
            } else {
                return expect_success(response, &url).await;
            }
        }
        bail!("{first} redirects more than {MAX_REDIRECTS} times")
    }

    async fn answer(&self, challenge: &str) -> Result<Option<HeaderValue>> {
        let basic = self.login.map(|login| BASE64_STANDARD.encode(format!("{}:{}", login.username, login.password)));
        let basic = basic.map(|encoded| HeaderValue::try_from(format!("Basic {encoded}"))).transpose()?;
        let (scheme, parameters) = parse_challenge(challenge);
        if scheme != "bearer" {
            return Ok(basic);
        }
        let realm = parameters.get("realm").context("the registry names no token service")?;
        let scope = format!("repository:{}:pull", self.name.repository);
        let encode = |text: &str| utf8_percent_encode(text, NON_ALPHANUMERIC).to_string();
        let service = encode(parameters.get("service").unwrap_or(&""));
        let separator = if realm.contains('?') { '&' } else { '?' };
        let url: Uri = format!("{realm}{separator}service={service}&scope={}", encode(&scope)).parse()?;
        if basic.is_some() && self.base.starts_with("https:") && url.scheme_str() != Some("https") {
            bail!(Refused(format!("the registry asks for the password to be sent to {realm} without TLS")));
        }
        let response =
            self.transport.get(&url, basic.map(|value| (AUTHORIZATION, value)).into_iter().collect()).await?;
        let reply: serde_json::Value =
            serde_json::from_slice(&read_document(expect_success(response, &url).await?).await?)?;
        let token = reply["token"].as_str().or(reply["access_token"].as_str()).context("no token came")?;
        Ok(Some(HeaderValue::try_from(format!("Bearer {token}"))?))
    }
}
