//! Capabilities and signals by name.

use anyhow::{Context, Result};
use rustix::thread::CapabilitySet;

const DEFAULT_CAPABILITIES: &str = "AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW \
    SETFCAP SETGID SETPCAP SETUID SYS_CHROOT";

/// A container's capabilities. `ALL` is applied first, so that single names adjust it. `ALL` means all that we hold.
pub fn capability_mask(add: &[&str], drop: &[&str]) -> Result<u64> {
    let is_all = |name: &&str| name.eq_ignore_ascii_case("ALL");
    let named = |names: &[&str]| {
        names.iter().filter(|name| !is_all(name)).try_fold(CapabilitySet::empty(), |set, name| {
            let capability = CapabilitySet::from_name(name.to_ascii_uppercase().trim_start_matches("CAP_"));
            anyhow::Ok(set | capability.with_context(|| format!("there is no capability named {name:?}"))?)
        })
    };
    let held = rustix::thread::capabilities(None)?.permitted;
    let base = match (drop.iter().any(is_all), add.iter().any(is_all)) {
        (true, _) => CapabilitySet::empty(),
        (false, true) => held,
        (false, false) => named(&DEFAULT_CAPABILITIES.split_whitespace().collect::<Vec<_>>())? & held,
    };
    let wanted = (base | named(add)?) - named(drop)?;
    if let Some((name, _)) = (wanted - held).iter_names().next() {
        anyhow::bail!("the node itself lacks CAP_{name}, so it cannot grant it");
    }
    Ok(wanted.bits())
}

const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP \
    TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// Reads a signal as images write it: `SIGQUIT`, `QUIT`, `3` or `SIGRTMIN+3`.
pub fn signal_number(name: &str) -> Option<i32> {
    let name = name.to_ascii_uppercase();
    let name = name.trim_start_matches("SIG");
    let from = |base: i32, offset: &str| base.checked_add(if offset.is_empty() { 0 } else { offset.parse().ok()? });
    let number = match (name.strip_prefix("RTMIN"), name.strip_prefix("RTMAX")) {
        (Some(offset), _) => from(34, offset)?,
        (_, Some(offset)) => from(64, offset)?,
        _ => name.parse().ok().or_else(|| SIGNALS.split_whitespace().zip(1..).find(|s| s.0 == name).map(|s| s.1))?,
    };
    (1..=64).contains(&number).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signals_are_read_in_every_spelling() {
        let read = ["SIGQUIT", "term", "9", "SIGRTMIN+3", "RTMAX-1", "SIGSYS", "SIGNOPE", "0"].map(signal_number);
        assert_eq!(read, [Some(3), Some(15), Some(9), Some(37), Some(63), Some(31), None, None]);
    }
}
