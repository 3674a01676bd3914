//! Encryption under a secret that people copy between servers.

use std::num::NonZeroU32;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::pbkdf2;
use ring::rand::{SystemRandom, generate};

use crate::{Error, Result};

const SALT_SIZE: usize = 16;
const SHORTEST_SECRET: usize = 16;
/// The secret may be one that a person chose.
const ROUNDS: NonZeroU32 = NonZeroU32::MIN.saturating_add(100_000);

pub fn new_secret() -> Result<String> {
    Ok(URL_SAFE_NO_PAD.encode(generate::<[u8; 32]>(&SystemRandom::new())?.expose()) + "\n")
}

/// The salt is new each time, so each key is used once and its nonce can be fixed.
fn key(secret: &str, salt: &[u8]) -> Result<(LessSafeKey, Nonce)> {
    let (secret, mut key) = (secret.trim_start_matches('\u{feff}').trim(), [0; 32]);
    if secret.len() < SHORTEST_SECRET {
        return Err(Error::Invalid(format!("the cluster's secret must have at least {SHORTEST_SECRET} characters")));
    }
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, salt, secret.as_bytes(), &mut key);
    Ok((LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &key)?), Nonce::assume_unique_for_key([0; NONCE_LEN])))
}

pub fn seal(secret: &str, plain: &[u8]) -> Result<Vec<u8>> {
    let (salt, mut sealed) = (generate::<[u8; SALT_SIZE]>(&SystemRandom::new())?.expose(), plain.to_vec());
    let (key, nonce) = key(secret, &salt)?;
    key.seal_in_place_append_tag(nonce, Aad::empty(), &mut sealed)?;
    Ok([&salt[..], &sealed].concat())
}

/// `None` if it was sealed under another secret.
pub fn unseal(secret: &str, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
    let (salt, sealed) = sealed.split_first_chunk_mut::<SALT_SIZE>()?;
    let (key, nonce) = key(secret, salt).ok()?;
    Some(key.open_in_place(nonce, Aad::empty(), sealed).ok()?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_secret_opens_it_however_its_file_was_saved() {
        let secret = new_secret().unwrap();
        let sealed = seal(&secret, b"keys").unwrap();
        assert_eq!(unseal(&format!("\u{feff}{}\r\n", secret.trim()), sealed.clone()).unwrap(), b"keys");
        assert_eq!(unseal(&new_secret().unwrap(), sealed), None);
        assert!(seal("short", b"keys").is_err());
    }
}
