use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::{Certificate, Identity, Result};

/// A self-contained kubeconfig whose cluster, user and context are all named `skeg`.
pub fn kubeconfig(server: &str, authority: &Certificate, user: &Identity) -> Result<String> {
    let [authority, certificate, key] =
        [authority.pem(), user.certificate.pem(), &user.key.to_pem()?].map(|pem| STANDARD.encode(pem));
    Ok(format!(
        "\
apiVersion: v1
kind: Config
current-context: skeg
clusters:
- name: skeg
  cluster:
    server: {server:?}
    certificate-authority-data: {authority}
users:
- name: skeg
  user:
    client-certificate-data: {certificate}
    client-key-data: {key}
contexts:
- name: skeg
  context:
    cluster: skeg
    user: skeg
"
    ))
}
