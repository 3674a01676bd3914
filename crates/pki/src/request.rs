use std::net::IpAddr;

use ring::signature::{self as ring_signature, UnparsedPublicKey, VerificationAlgorithm};
use rustls::pki_types::CertificateSigningRequestDer;
use rustls::pki_types::pem::PemObject;
use x509_cert::der::asn1::Ia5String;
use x509_cert::der::oid::db::{rfc5912, rfc8410};
use x509_cert::der::oid::{AssociatedOid, ObjectIdentifier};
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::Extensions;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::name::Name;
use x509_cert::request::{CertReq, CertReqInfo, ExtensionReq};
use x509_cert::spki::SubjectPublicKeyInfoOwned;

use crate::key::{signature_algorithm, to_pem};
use crate::{Error, Key, Result, Subject};

/// A public key and the names that it asks to be certified for.
#[derive(Clone)]
pub struct Request {
    pub(crate) subject: Name,
    pub(crate) public_key: SubjectPublicKeyInfoOwned,
    pub(crate) hosts: Vec<GeneralName>,
}

fn host_name(host: &str) -> Result<GeneralName> {
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok(address.into());
    }
    let name = rustls::pki_types::DnsName::try_from(host.strip_prefix("*.").unwrap_or(host));
    name.map_err(|_| Error::Invalid(format!("{host:?} is neither a DNS name nor an IP address")))?;
    Ok(GeneralName::DnsName(Ia5String::new(host)?))
}

fn verifier(request: &CertReq) -> Option<&'static dyn VerificationAlgorithm> {
    let parameters = request.info.public_key.algorithm.parameters.as_ref();
    let curve = parameters.and_then(|curve| curve.decode_as::<ObjectIdentifier>().ok());
    Some(match (request.algorithm.oid, curve) {
        (rfc5912::ECDSA_WITH_SHA_256, Some(rfc5912::SECP_256_R_1)) => &ring_signature::ECDSA_P256_SHA256_ASN1,
        (rfc5912::ECDSA_WITH_SHA_384, Some(rfc5912::SECP_256_R_1)) => &ring_signature::ECDSA_P256_SHA384_ASN1,
        (rfc5912::ECDSA_WITH_SHA_256, Some(rfc5912::SECP_384_R_1)) => &ring_signature::ECDSA_P384_SHA256_ASN1,
        (rfc5912::ECDSA_WITH_SHA_384, Some(rfc5912::SECP_384_R_1)) => &ring_signature::ECDSA_P384_SHA384_ASN1,
        (rfc5912::SHA_256_WITH_RSA_ENCRYPTION, _) => &ring_signature::RSA_PKCS1_1024_8192_SHA256_FOR_LEGACY_USE_ONLY,
        (rfc5912::SHA_384_WITH_RSA_ENCRYPTION, _) => &ring_signature::RSA_PKCS1_2048_8192_SHA384,
        (rfc5912::SHA_512_WITH_RSA_ENCRYPTION, _) => &ring_signature::RSA_PKCS1_1024_8192_SHA512_FOR_LEGACY_USE_ONLY,
        (rfc8410::ID_ED_25519, _) => &ring_signature::ED25519,
        _ => return None,
    })
}

impl Request {
    pub fn new(key: &Key, subject: &Subject, hosts: &[String]) -> Result<Self> {
        let hosts = hosts.iter().map(|host| host_name(host)).collect::<Result<_>>()?;
        Ok(Self { subject: subject.encode()?, public_key: key.public()?, hosts })
    }

    /// Reads a PEM certificate request and checks its signature.
    pub fn parse(pem: &[u8]) -> Result<Self> {
        let request = CertReq::from_der(&CertificateSigningRequestDer::from_pem_slice(pem)?)?;
        let algorithm = verifier(&request).ok_or_else(|| {
            Error::Invalid("unsupported signature; use RSA, P-256, P-384 or Ed25519, with SHA-256 or stronger".into())
        })?;
        UnparsedPublicKey::new(algorithm, request.info.public_key.subject_public_key.raw_bytes())
            .verify(&request.info.to_der()?, request.signature.raw_bytes())
            .map_err(|_| Error::Invalid("the certificate request's signature does not match its key".into()))?;
        let mut hosts = Vec::new();
        let wishes = request.info.attributes.iter().filter(|attribute| attribute.oid == ExtensionReq::OID);
        for extensions in wishes.flat_map(|attribute| attribute.values.iter()) {
            for extension in extensions.decode_as::<Extensions>()? {
                if extension.extn_id == SubjectAltName::OID {
                    hosts.extend(SubjectAltName::from_der(extension.extn_value.as_bytes())?.0);
                }
            }
        }
        Ok(Self { subject: request.info.subject, public_key: request.info.public_key, hosts })
    }

    /// Writes this request as PEM, signed by the key that it was made with.
    pub fn to_pem(&self, key: &Key) -> Result<String> {
        let mut attributes = x509_cert::attr::Attributes::new();
        if !self.hosts.is_empty() {
            let hosts = crate::authority::extension(&SubjectAltName(self.hosts.clone()), false)?;
            attributes.insert(ExtensionReq(vec![hosts]).try_into()?)?;
        }
        let (subject, public_key) = (self.subject.clone(), self.public_key.clone());
        let info = CertReqInfo { version: Default::default(), subject, public_key, attributes };
        let request = CertReq { signature: key.sign(&info)?, algorithm: signature_algorithm(), info };
        to_pem("CERTIFICATE REQUEST", &request.to_der()?)
    }

    /// The same key under a name of the signer's choosing, and for no host.
    pub fn renamed(self, subject: &Subject) -> Result<Self> {
        Ok(Self { subject: subject.encode()?, hosts: Vec::new(), ..self })
    }

    pub fn subject(&self) -> Subject {
        Subject::read(&self.subject)
    }

    pub fn names_a_host(&self) -> bool {
        self.hosts.iter().any(is_host)
    }

    /// Whether it asks for an e-mail address, a URI or any other name that is not a host's.
    pub fn names_a_non_host(&self) -> bool {
        !self.hosts.iter().all(is_host)
    }

    pub fn key_fingerprint(&self) -> String {
        crate::token::fingerprint(self.public_key.subject_public_key.raw_bytes())
    }
}

fn is_host(name: &GeneralName) -> bool {
    matches!(name, GeneralName::DnsName(_) | GeneralName::IpAddress(_))
}
