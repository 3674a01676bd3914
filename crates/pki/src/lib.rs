//! The cluster's certificate authority and what follows from it: certificates, TLS settings, kubeconfigs, join tokens.

mod authority;
mod files;
mod key;
mod kubeconfig;
mod request;
mod sealing;
mod subject;
pub mod tls;
mod token;

pub use authority::{Authority, Certificate, Identity, Profile};
pub use files::write_private;
pub use key::Key;
pub use kubeconfig::kubeconfig;
pub use request::Request;
pub use sealing::{new_secret, seal, unseal};
pub use subject::Subject;
pub use token::JoinToken;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Invalid(String),
    #[error("malformed X.509 data: {0}")]
    Encoding(#[from] x509_cert::der::Error),
    #[error("malformed PEM: {0}")]
    Pem(#[from] rustls::pki_types::pem::Error),
    #[error("unusable private key: {0}")]
    Key(#[from] ring::error::KeyRejected),
    #[error("the system's random number generator failed")]
    Random(#[from] ring::error::Unspecified),
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}
