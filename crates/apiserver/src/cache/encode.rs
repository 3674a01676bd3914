//! An object's bytes in the store. Every write passes here, so nothing is stored that cannot be read back.

use skeg_api::{ApiError, ApiResult, Reason, Value};

/// What one object may take in the store, as in etcd.
const MAX_BYTES: usize = 3 << 19;
/// Defaults and `managedFields` deepen what a client sent. The JSON parser stops at 127 levels.
const MAX_LEVELS: usize = 120;

/// If `may_drop_owners`, an object that fits only without its `managedFields` loses them, as upstream's does.
pub(super) fn encode(object: &mut Value, may_drop_owners: bool) -> ApiResult<Vec<u8>> {
    match encode_whole(object) {
        Err(_) if may_drop_owners && object["metadata"].remove("managedFields").is_some() => encode_whole(object),
        outcome => outcome,
    }
}

fn encode_whole(object: &Value) -> ApiResult<Vec<u8>> {
    let mut json = Vec::with_capacity(least_bytes(object, MAX_LEVELS)? * 3 / 2);
    object.write_json(&mut json);
    within_limit(json.len())?;
    Ok(json)
}

/// Values share parts, so a small one can stand for a huge text. This finds that out without writing it.
fn least_bytes(value: &Value, levels: usize) -> ApiResult<usize> {
    let levels = levels.checked_sub(1).ok_or_else(|| {
        ApiError::bad_request(format!("with its defaults, the object nests more than {MAX_LEVELS} levels deep"))
    })?;
    let members = value.entries().iter().map(|(key, member)| (key.len(), member));
    let mut children = value.items().iter().map(|item| (0, item)).chain(members);
    children.try_fold(1 + value.str().len(), |sum, (key, child)| within_limit(sum + key + least_bytes(child, levels)?))
}

fn within_limit(bytes: usize) -> ApiResult<usize> {
    if bytes <= MAX_BYTES {
        return Ok(bytes);
    }
    let problem = format!("the object takes more than the limit of {MAX_BYTES} bytes; keep large data in a volume");
    Err(ApiError::new(Reason::RequestEntityTooLarge, problem))
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use super::*;

    #[test]
    fn what_is_stored_can_be_read_back() {
        let nested = |levels| (1..levels).fold(value!({}), |inner, _| value!({"a": inner}));
        let json = encode_whole(&nested(MAX_LEVELS)).unwrap();
        assert_eq!(Value::from_json(&json).unwrap(), nested(MAX_LEVELS));
        assert_eq!(encode_whole(&nested(MAX_LEVELS + 1)).unwrap_err().code, 400);
    }

    #[test]
    fn a_huge_text_is_refused_unwritten() {
        let petabytes = (0..50).fold(value!("x"), |half, _| value!([half.clone(), half]));
        assert_eq!(encode_whole(&petabytes).unwrap_err().code, 413);
    }

    #[test]
    fn owners_give_way_to_data() {
        let half = "x".repeat(MAX_BYTES / 2);
        let mut object = value!({"metadata": {"managedFields": [half.as_str()]}, "data": half.as_str()});
        assert_eq!(encode(&mut object, false).unwrap_err().code, 413);
        encode(&mut object, true).unwrap();
        assert_eq!(object, value!({"metadata": {}, "data": half.as_str()}));
    }
}
