use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use x509_cert::der::asn1::BitString;
use x509_cert::der::oid::db::rfc5912::{ID_EC_PUBLIC_KEY, SECP_256_R_1};
use x509_cert::der::{Encode, pem};
use x509_cert::spki::{AlgorithmIdentifierOwned, SubjectPublicKeyInfoOwned};

use crate::Result;

/// A P-256 private key.
pub struct Key {
    pub(crate) pkcs8: Vec<u8>,
    pair: EcdsaKeyPair,
}

pub(crate) fn to_pem(label: &str, der: &[u8]) -> Result<String> {
    Ok(pem::encode_string(label, pem::LineEnding::LF, der).map_err(x509_cert::der::Error::from)?)
}

impl Key {
    pub fn generate() -> Result<Self> {
        Self::from_pkcs8(EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &SystemRandom::new())?.as_ref())
    }

    /// Reads the first private key in the text.
    pub fn from_pem(text: &str) -> Result<Self> {
        Self::from_pkcs8(PrivatePkcs8KeyDer::from_pem_slice(text.as_bytes())?.secret_pkcs8_der())
    }

    fn from_pkcs8(pkcs8: &[u8]) -> Result<Self> {
        let pair = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, pkcs8, &SystemRandom::new())?;
        Ok(Self { pkcs8: pkcs8.into(), pair })
    }

    pub fn to_pem(&self) -> Result<String> {
        to_pem("PRIVATE KEY", &self.pkcs8)
    }

    pub(crate) fn to_der(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.pkcs8.clone().into())
    }

    pub(crate) fn public(&self) -> Result<SubjectPublicKeyInfoOwned> {
        Ok(SubjectPublicKeyInfoOwned {
            algorithm: AlgorithmIdentifierOwned { oid: ID_EC_PUBLIC_KEY, parameters: Some(SECP_256_R_1.into()) },
            subject_public_key: BitString::from_bytes(self.pair.public_key().as_ref())?,
        })
    }

    pub(crate) fn sign(&self, value: &impl Encode) -> Result<BitString> {
        Ok(BitString::from_bytes(self.pair.sign(&SystemRandom::new(), &value.to_der()?)?.as_ref())?)
    }
}

pub(crate) fn signature_algorithm() -> AlgorithmIdentifierOwned {
    AlgorithmIdentifierOwned { oid: x509_cert::der::oid::db::rfc5912::ECDSA_WITH_SHA_256, parameters: None }
}
