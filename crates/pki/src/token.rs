use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ring::digest::{SHA256, digest};
use ring::hmac;

use crate::{Authority, Error, Result};

const PREFIX: &str = "skeg1";

pub(crate) fn fingerprint(bytes: &[u8]) -> String {
    URL_SAFE_NO_PAD.encode(digest(&SHA256, bytes))
}

/// `skeg1.CA.EXPIRY.PROOF`: the CA's hash, by which a node knows the server, and a MAC, by which the server knows
/// the node. No server stores it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinToken {
    pub(crate) authority: String,
    expires: u64,
    proof: Vec<u8>,
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn claim(expires: u64) -> Vec<u8> {
    format!("{PREFIX} join token until {expires}").into()
}

impl Authority {
    fn token_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.0.key.pkcs8)
    }

    pub fn join_token(&self, now: SystemTime, lifetime: Duration) -> JoinToken {
        let expires = seconds(now).saturating_add(lifetime.as_secs());
        let proof = hmac::sign(&self.token_key(), &claim(expires)).as_ref().into();
        JoinToken { authority: fingerprint(&self.certificate().der), expires, proof }
    }

    pub fn check_join_token(&self, token: &JoinToken, now: SystemTime) -> Result<()> {
        let refuse =
            |why| Err(Error::Invalid(format!("the join token {why}; run `skeg token` on the server for another")));
        match hmac::verify(&self.token_key(), &claim(token.expires), &token.proof) {
            Err(_) => refuse("is not this cluster's"),
            Ok(()) if seconds(now) >= token.expires => refuse("has expired"),
            Ok(()) => Ok(()),
        }
    }
}

impl fmt::Display for JoinToken {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{PREFIX}.{}.{}.{}", self.authority, self.expires, URL_SAFE_NO_PAD.encode(&self.proof))
    }
}

impl FromStr for JoinToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let parts: Vec<&str> = text.trim_start_matches('\u{feff}').trim().split('.').collect();
            let [PREFIX, authority, expires, proof] = parts[..] else { return None };
            let proof = URL_SAFE_NO_PAD.decode(proof).ok().filter(|proof| proof.len() == SHA256.output_len())?;
            Some(Self { authority: authority.into(), expires: expires.parse().ok()?, proof })
        };
        parse().ok_or_else(|| {
            Error::Invalid("that is not a whole join token; copy the line that `skeg token` prints".into())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_good_only_for_its_own_cluster_and_time() {
        let (ours, theirs) = (Authority::generate("a").unwrap(), Authority::generate("a").unwrap());
        let (now, hour) = (SystemTime::now(), Duration::from_secs(3600));
        let token: JoinToken = format!("\u{feff}{}\r\n", ours.join_token(now, hour)).parse().unwrap();
        ours.check_join_token(&token, now).unwrap();
        assert!(ours.check_join_token(&token, now + hour).unwrap_err().to_string().contains("expired"));
        assert!(theirs.check_join_token(&token, now).is_err());
        assert!(ours.check_join_token(&JoinToken { expires: u64::MAX, ..token.clone() }, now).is_err());
        assert!(token.to_string()[..80].parse::<JoinToken>().is_err());
    }
}
