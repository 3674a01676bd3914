use http::HeaderMap;
use percent_encoding::percent_decode_str;
use skeg_api::{ApiError, ApiResult, ResourceId, Text};

use super::{ANONYMOUS, AUTHENTICATED, Attributes, UNAUTHENTICATED, User, tokens};
use crate::server::Core;

const PREFIX: &str = "impersonate-";

impl Core {
    /// The user that the `Impersonate-*` headers ask to be, each part of whom the real one must be allowed to claim.
    pub(crate) fn impersonate(&self, real: User, headers: &HeaderMap) -> ApiResult<User> {
        let mut asked =
            headers.iter().filter_map(|(name, value)| Some((name.as_str().strip_prefix(PREFIX)?, value))).peekable();
        if asked.peek().is_none() {
            return Ok(real);
        }
        let claim = |group: &'static str, plural: &'static str, subresource: &str, namespace: &str, name: &str| {
            let about = Attributes::of_object(
                &real,
                "impersonate",
                &ResourceId::new_static(group, "v1", plural),
                namespace,
                name,
            );
            self.authorize(&Attributes { subresource: subresource.into(), ..about })
        };
        let mut user = User::new();
        for (part, value) in asked {
            let value = &*String::from_utf8_lossy(value.as_bytes());
            match (part, part.strip_prefix("extra-")) {
                ("user", _) => {
                    match tokens::service_account(value) {
                        Some((namespace, name)) => claim("", "serviceaccounts", "", namespace, name)?,
                        None => claim("", "users", "", "", value)?,
                    }
                    user.set_username(value);
                }
                ("group", _) => claim("", "groups", "", "", value).map(|()| user.groups_mut().push(value))?,
                ("uid", _) => claim("authentication.k8s.io", "uids", "", "", value).map(|()| user.set_uid(value))?,
                (_, Some(key)) => {
                    let key = percent_decode_str(key).decode_utf8_lossy();
                    claim("authentication.k8s.io", "userextras", &key, "", value)?;
                    user.raw_mut()["extra"][&*key].list_mut().push(value.into());
                }
                _ => {}
            }
        }
        if user.username().is_empty() {
            return Err(ApiError::bad_request("impersonating a group, a UID or an extra needs Impersonate-User too"));
        }
        if let Some((namespace, _)) = tokens::service_account(user.username()).filter(|_| user.groups().is_empty()) {
            user.set_groups(tokens::service_account_groups(namespace).map(Text::from));
        }
        if !user.groups().contains(AUTHENTICATED) && !user.groups().contains(UNAUTHENTICATED) {
            let standing = if user.username() == ANONYMOUS { UNAUTHENTICATED } else { AUTHENTICATED };
            user.groups_mut().push(standing);
        }
        Ok(user)
    }
}
