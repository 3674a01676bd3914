//! A read-only OCI registry over TLS, at `registry.test`.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rustls::{ServerConfig, ServerConnection, StreamOwned};
use skeg_pki::tls::Presented;
use skeg_pki::{Authority, Profile, Subject};

use super::GATEWAY;
use super::image::{MANIFEST_TYPE, contents, digest};

pub struct Registry {
    listener: TcpListener,
    pub authority_pem: String,
}

impl Registry {
    pub fn start() -> Self {
        contents();
        let authority = Authority::generate("test registry CA").unwrap();
        let identity =
            authority.issue(&Subject::new("registry", &[]), &["registry.test".into()], Profile::SERVER).unwrap();
        let mut tls =
            Arc::unwrap_or_clone(Presented::new(&identity, authority.certificate()).unwrap().server_config().unwrap());
        tls.alpn_protocols.clear();
        let (listener, tls) = (TcpListener::bind((GATEWAY, 443)).unwrap(), Arc::new(tls));
        let accepting = listener.try_clone().unwrap();
        std::thread::spawn(move || {
            while let Ok((stream, _)) = accepting.accept() {
                let tls = tls.clone();
                std::thread::spawn(move || answer(stream, tls));
            }
        });
        Self { listener, authority_pem: authority.certificate().pem().into() }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).unwrap();
    }
}

fn answer(stream: TcpStream, tls: Arc<ServerConfig>) -> io::Result<()> {
    let mut stream = StreamOwned::new(ServerConnection::new(tls).unwrap(), stream);
    let head: Vec<String> =
        BufReader::new(&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut words = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ');
    let (method, path) = (words.next(), words.next().unwrap_or_default());
    let found = path.strip_prefix("/v2/box/").and_then(|rest| contents().get(rest.split_once('/')?.1));
    let (status, body) = match found {
        Some(body) => (200, &body[..]),
        None if path == "/v2/" => (200, &b"{}"[..]),
        None => (404, &br#"{"errors":[{"code":"MANIFEST_UNKNOWN","message":"manifest unknown"}]}"#[..]),
    };
    let kind = if path.contains("/manifests/") { MANIFEST_TYPE } else { "application/octet-stream" };
    let headers =
        format!("Content-Type: {kind}\r\nContent-Length: {}\r\nDocker-Content-Digest: {}", body.len(), digest(body));
    stream.write_all(format!("HTTP/1.1 {status} \r\n{headers}\r\nConnection: close\r\n\r\n").as_bytes())?;
    stream.write_all(if method == Some("HEAD") { &[] } else { body })?;
    stream.conn.send_close_notify();
    stream.flush()
}
