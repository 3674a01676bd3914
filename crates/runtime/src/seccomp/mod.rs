//! Seccomp filters: skeg's default, and profiles in the OCI runtime format.

mod compile;
mod default;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

pub use default::default_filter;

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;

const fn fail_with(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | (errno.cast_unsigned() & 0xffff)
}

struct Policy<'a> {
    default: u32,
    /// For each call, the first rule whose conditions all hold decides.
    rules: Vec<Rule<'a>>,
    /// Calls newer than all of these fail with ENOSYS, so that a libc falls back to an older one. Empty: no such rule.
    known: Vec<&'a str>,
}

struct Rule<'a> {
    call: &'a str,
    conditions: Vec<Condition>,
    action: u32,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Condition {
    index: u8,
    op: Comparison,
    value: u64,
    #[serde(default)]
    value_two: u64,
}

#[derive(Clone, Copy, Deserialize)]
enum Comparison {
    #[serde(rename = "SCMP_CMP_EQ")]
    Equal,
    #[serde(rename = "SCMP_CMP_NE")]
    NotEqual,
    #[serde(rename = "SCMP_CMP_LT")]
    Less,
    #[serde(rename = "SCMP_CMP_LE")]
    AtMost,
    #[serde(rename = "SCMP_CMP_GT")]
    Greater,
    #[serde(rename = "SCMP_CMP_GE")]
    AtLeast,
    /// The argument, masked with `value`, equals `value_two`.
    #[serde(rename = "SCMP_CMP_MASKED_EQ")]
    MaskedEqual,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Profile {
    default_action: String,
    default_errno_ret: Option<i32>,
    #[serde(default)]
    syscalls: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    names: Vec<String>,
    action: String,
    errno_ret: Option<i32>,
    args: Option<Vec<Condition>>,
}

fn action(name: &str, errno: Option<i32>) -> Result<u32> {
    Ok(match name {
        "SCMP_ACT_ALLOW" => ALLOW,
        "SCMP_ACT_ERRNO" => fail_with(errno.unwrap_or(libc::EPERM)),
        "SCMP_ACT_KILL" | "SCMP_ACT_KILL_THREAD" => libc::SECCOMP_RET_KILL_THREAD,
        "SCMP_ACT_KILL_PROCESS" => libc::SECCOMP_RET_KILL_PROCESS,
        "SCMP_ACT_TRAP" => libc::SECCOMP_RET_TRAP,
        "SCMP_ACT_TRACE" => libc::SECCOMP_RET_TRACE,
        "SCMP_ACT_LOG" => libc::SECCOMP_RET_LOG,
        other => bail!("the action {other} is not supported"),
    })
}

/// Compiles a profile in the OCI runtime format. Calls that this machine does not have are skipped.
pub fn filter_from_profile(json: &str) -> Result<Vec<u64>> {
    let profile: Profile = serde_json::from_str(json.trim_start_matches('\u{feff}')).context("reading the profile")?;
    let default = action(&profile.default_action, profile.default_errno_ret)?;
    let mut rules = Vec::new();
    for entry in &profile.syscalls {
        let (action, conditions) = (action(&entry.action, entry.errno_ret)?, entry.args.clone().unwrap_or_default());
        ensure!(conditions.iter().all(|condition| condition.index < 6), "an argument's index must be below 6");
        ensure!(conditions.len() <= 6, "a rule may have at most 6 conditions");
        rules.extend(entry.names.iter().map(|call| Rule { call, conditions: conditions.clone(), action }));
    }
    let permissive = matches!(default, ALLOW | libc::SECCOMP_RET_LOG | libc::SECCOMP_RET_TRACE);
    let known = if permissive { Vec::new() } else { rules.iter().map(|rule| rule.call).collect() };
    let filter = compile::compile(&Policy { default, rules, known });
    ensure!(filter.len() <= libc::BPF_MAXINSNS as usize, "the profile is too large for the kernel");
    Ok(filter)
}

#[cfg(test)]
mod tests;
