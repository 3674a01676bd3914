use anyhow::{Context, Result};

use super::Cgroup;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub cpu_nanos: u64,
    pub memory_bytes: u64,
    /// Memory in use, less the file cache that the kernel would drop first.
    pub working_set_bytes: u64,
    pub rss_bytes: u64,
    pub page_faults: u64,
    pub major_page_faults: u64,
    pub processes: u64,
}

fn field(table: &str, name: &str) -> u64 {
    table.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok()).unwrap_or(0)
}

impl Cgroup {
    fn number(&self, controller: &str, file: &str) -> Result<u64> {
        self.read(controller, file)?.trim().parse().with_context(|| format!("{file} holds no number"))
    }

    pub fn usage(&self) -> Result<Usage> {
        let memory = self.read("memory", "memory.stat")?;
        let stat = |v1: &str, v2: &str| field(&memory, if self.unified { v2 } else { v1 });
        let rss_bytes = stat("total_rss", "anon");
        let (cpu_nanos, memory_file) = if self.unified {
            (field(&self.read("", "cpu.stat")?, "usage_usec") * 1000, "memory.current")
        } else {
            (self.number("cpuacct", "cpuacct.usage")?, "memory.usage_in_bytes")
        };
        // The machine's root cgroup has no file for its total, nor for its process count.
        let memory_bytes = self.number("memory", memory_file).unwrap_or(rss_bytes + stat("total_cache", "file"));
        Ok(Usage {
            cpu_nanos,
            memory_bytes,
            working_set_bytes: memory_bytes.saturating_sub(stat("total_inactive_file", "inactive_file")),
            rss_bytes,
            page_faults: stat("total_pgfault", "pgfault"),
            major_page_faults: stat("total_pgmajfault", "pgmajfault"),
            processes: self.number("pids", "pids.current").unwrap_or(0),
        })
    }

    /// The limit on this cgroup's memory, if it has one.
    pub fn memory_limit(&self) -> Option<u64> {
        self.number("memory", if self.unified { "memory.max" } else { "memory.limit_in_bytes" }).ok()
    }

    pub(crate) fn ran_out_of_memory(&self) -> Result<bool> {
        let events = self.read("memory", if self.unified { "memory.events" } else { "memory.oom_control" })?;
        Ok(field(&events, "oom_kill") > 0)
    }
}
