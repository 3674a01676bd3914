//! The server's own secrets: the key that encrypts Secrets at rest, the key that signs tokens, and the identity with
//! which it vouches for users to aggregated servers.

use std::{fs, io, path::Path};

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    error::Unspecified,
    rand::{self, SystemRandom},
    signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair},
};
use skeg_api::{Element, Value, value};
use skeg_pki::Authority;

use crate::StartError;

/// Starts an encrypted value, as `{` starts a plain one.
const SEALED: u8 = 1;

pub struct Keys {
    sealing: LessSafeKey,
    pub signing: EcdsaKeyPair,
    pub proxy_authority: Authority,
    pub random: SystemRandom,
}

impl Keys {
    pub fn generate() -> skeg_pki::Result<Self> {
        Self::read(&Self::new_file()?)
    }

    /// New keys beside an existing store would leave its Secrets unreadable, so then the file must be there.
    pub fn open(path: &Path, has_store: bool) -> Result<Self, StartError> {
        let file = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !has_store => {
                let file = Self::new_file()?;
                skeg_pki::write_private(path, &file.to_string())
                    .map_err(|error| StartError::File(path.into(), error))?;
                Some(file)
            }
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(StartError::File(path.into(), error)),
            read => read.ok().and_then(|json| Value::from_json(&json).ok()),
        };
        file.and_then(|file| Self::read(&file).ok()).ok_or_else(|| StartError::Keys(path.into()))
    }

    fn new_file() -> skeg_pki::Result<Value> {
        let random = SystemRandom::new();
        Ok(value!({
            "secrets": rand::generate::<[u8; 32]>(&random)?.expose().to_vec().write(),
            "tokens": EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &random)?.as_ref().to_vec().write(),
            "frontProxy": Authority::generate("skeg front proxy")?.0.to_pem()?,
        }))
    }

    fn read(file: &Value) -> skeg_pki::Result<Self> {
        let (bytes, random) = (|key| Vec::<u8>::read(&file[key]).unwrap_or_default(), SystemRandom::new());
        Ok(Self {
            sealing: LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &bytes("secrets"))?),
            signing: EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &bytes("tokens"), &random)?,
            proxy_authority: Authority(skeg_pki::Identity::from_pem(file["frontProxy"].str())?),
            random,
        })
    }

    /// Encrypts a value, bound to its key in the store so that it cannot be moved to another.
    pub fn seal(&self, store_key: &str, mut value: Vec<u8>) -> Result<Vec<u8>, Unspecified> {
        let nonce = rand::generate::<[u8; NONCE_LEN]>(&self.random)?.expose();
        self.sealing.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(store_key), &mut value)?;
        Ok([&[SEALED], &nonce[..], &value].concat())
    }

    /// The plain form of any stored value.
    pub fn unseal<'a>(&self, store_key: &str, stored: &'a mut [u8]) -> Result<&'a [u8], Unspecified> {
        if stored.first() != Some(&SEALED) {
            return Ok(stored);
        }
        let (nonce, sealed) = stored[1..].split_first_chunk_mut::<NONCE_LEN>().ok_or(Unspecified)?;
        Ok(self.sealing.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(store_key), sealed)?)
    }
}
