//! Which certificates a remote server may present.

use std::sync::Arc;

use rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

#[derive(Default)]
pub struct Trust {
    /// PEM. With none, the system's roots.
    pub bundle: Option<Vec<u8>>,
    /// An APIService's `insecureSkipTLSVerify`.
    pub accepts_any: bool,
    /// A certificate and its key to present, as PEM.
    pub identity: Option<String>,
}

#[derive(Debug)]
struct Verifier {
    listed: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    accepts_any: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    pub fn client_config(&self) -> Result<Arc<ClientConfig>, String> {
        let listed = match self.bundle.as_ref().filter(|bundle| !bundle.is_empty()) {
            Some(bundle) => CertificateDer::pem_slice_iter(bundle)
                .collect::<Result<_, _>>()
                .map_err(|error| format!("unusable caBundle: {error}"))?,
            None if self.accepts_any => Vec::new(),
            None => rustls_native_certs::load_native_certs().certs,
        };
        let (provider, mut roots) = (skeg_pki::tls::provider(), RootCertStore::empty());
        roots.add_parsable_certificates(listed.iter().cloned());
        let verifier = Verifier {
            listed,
            roots,
            accepts_any: self.accepts_any,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let Some(pem) = self.identity.as_ref().map(String::as_bytes) else {
            return Ok(Arc::new(builder.with_no_client_auth()));
        };
        let identity = CertificateDer::from_pem_slice(pem)
            .and_then(|certificate| Ok((certificate, PrivateKeyDer::from_pem_slice(pem)?)));
        let (certificate, key) = identity.map_err(|error| error.to_string())?;
        builder.with_client_auth_cert(vec![certificate], key).map(Arc::new).map_err(|error| error.to_string())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.accepts_any {
            let parsed = ParsedCertificate::try_from(leaf)?;
            // As in Go, a certificate that is itself in the bundle needs no chain. `openssl req -x509` makes such a one.
            if !self.listed.contains(leaf) {
                verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, chain, now, self.algorithms.all)?;
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
