//! A small HTTPS server with a CA of its own, for what skeg calls: a registry, a webhook or an aggregated API.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;

use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use skeg_pki::{Authority, Profile, Subject};

pub struct HttpsServer {
    pub listener: TcpListener,
    pub authority_pem: String,
}

pub struct Call {
    pub method: String,
    pub path: String,
    /// Lines such as `x-remote-user: admin`, in lower case.
    pub headers: Vec<String>,
    pub body: Vec<u8>,
}

/// A status, header lines that each end in CRLF, and a body.
pub type Answer = (u16, String, Vec<u8>);

impl HttpsServer {
    /// Serves with a certificate for `name`, until it is dropped.
    pub fn start(address: (&str, u16), name: &str, answer: impl Fn(&Call) -> Answer + Send + Sync + 'static) -> Self {
        let authority = Authority::generate("test CA").unwrap();
        let identity = authority.issue(&Subject::new("server", &[]), &[name.into()], Profile::SERVER).unwrap();
        let pem = identity.to_pem().unwrap();
        let (certificate, key) =
            (CertificateDer::from_pem_slice(pem.as_bytes()), PrivateKeyDer::from_pem_slice(pem.as_bytes()));
        let builder =
            ServerConfig::builder_with_provider(skeg_pki::tls::provider()).with_safe_default_protocol_versions();
        let tls =
            builder.unwrap().with_no_client_auth().with_single_cert(vec![certificate.unwrap()], key.unwrap()).unwrap();
        let (listener, shared) = (TcpListener::bind(address).unwrap(), Arc::new((Arc::new(tls), answer)));
        let accepting = listener.try_clone().unwrap();
        std::thread::spawn(move || {
            while let Ok((stream, _)) = accepting.accept() {
                let shared = shared.clone();
                std::thread::spawn(move || serve(stream, shared.0.clone(), &shared.1));
            }
        });
        Self { listener, authority_pem: authority.certificate().pem().into() }
    }
}

impl Drop for HttpsServer {
    fn drop(&mut self) {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).unwrap();
    }
}

fn serve(stream: TcpStream, tls: Arc<ServerConfig>, answer: impl Fn(&Call) -> Answer) -> io::Result<()> {
    let mut reader = BufReader::new(StreamOwned::new(ServerConnection::new(tls).unwrap(), stream));
    let head: Vec<String> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut words = head.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ').map(String::from);
    let headers: Vec<_> = head[1..].iter().map(|line| line.to_lowercase()).collect();
    let length = headers.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or_default()];
    reader.read_exact(&mut body)?;
    let call = Call { method: words.next().unwrap_or_default(), path: words.next().unwrap_or_default(), headers, body };

    let ((status, headers, body), mut stream) = (answer(&call), reader.into_inner());
    write!(stream, "HTTP/1.1 {status} \r\n{headers}Content-Length: {}\r\nConnection: close\r\n\r\n", body.len())?;
    stream.write_all(if call.method == "HEAD" { &[] } else { &body })?;
    stream.conn.send_close_notify();
    stream.flush()
}
