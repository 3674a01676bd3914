//! Commands that look at a container from the inside.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;
use std::{fs, io, thread};

use crate::Outcome;

#[allow(unsafe_code)]
fn kernel(call: &str, path: &str, device: u64) -> Outcome {
    unsafe extern "C" {
        safe fn unshare(flags: i32) -> i32;
        fn access(path: *const std::ffi::c_char, mode: i32) -> i32;
        fn mknod(path: *const std::ffi::c_char, mode: u32, device: u64) -> i32;
    }
    const NEW_USER_NAMESPACE: i32 = 0x1000_0000;
    const MAY_WRITE: i32 = 2;
    const CHARACTER_DEVICE: u32 = 0o020_600;
    let path = CString::new(path)?;
    let result = match call {
        "unshare" => unshare(NEW_USER_NAMESPACE),
        // SAFETY: the path is a C string that outlives the call.
        "access" => unsafe { access(path.as_ptr(), MAY_WRITE) },
        // SAFETY: likewise.
        _ => unsafe { mknod(path.as_ptr(), CHARACTER_DEVICE, device) },
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error().into()) }
}

pub fn run(words: &[&str]) -> Outcome {
    match *words {
        ["unshare-user"] => kernel("unshare", "", 0)?,
        ["may-write", path] => kernel("access", path, 0)?,
        ["mknod", path, major] => kernel("mknod", path, major.parse::<u64>()? << 8)?,
        ["mkdir", path] => fs::create_dir(path)?,
        ["symlink", target, path] => std::os::unix::fs::symlink(target, path)?,
        ["readlink", path] => println!("{}", fs::read_link(path)?.display()),
        ["fill", path, mebibytes] => fs::write(path, vec![1; mebibytes.parse::<usize>()? << 20])?,
        ["stat", path] => {
            let found = fs::metadata(path)?;
            println!("{:o} {}:{}", found.mode() & 0o7777, found.uid(), found.gid());
        }
        ["status", pid, ref fields @ ..] => {
            let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
            for field in fields {
                let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
                println!("{}", value.ok_or("no such field")?.split_whitespace().collect::<Vec<_>>().join(" "));
            }
        }
        ["threads", count] => {
            for _ in 0..count.parse()? {
                thread::Builder::new().spawn(thread::park)?;
            }
        }
        ["count", last, milliseconds] => {
            for number in 1..=last.parse::<u64>()? {
                println!("{number}");
                thread::sleep(Duration::from_millis(milliseconds.parse()?));
            }
        }
        ["await", path] => {
            while !fs::exists(path)? {
                thread::sleep(Duration::from_millis(10));
            }
        }
        _ => return Err(format!("unknown command {words:?}").into()),
    }
    Ok(())
}
