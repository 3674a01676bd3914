//! The test image: one static program in one layer.

use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use flate2::Compression;
use flate2::write::GzEncoder;
use skeg_api::value;

use super::output;

pub const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// The path of the static `testbox`, which also runs on a [`super::Host`].
pub fn testbox() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../testbox/src");
        let mut files: Vec<_> =
            source.read_dir().unwrap().map(|file| std::fs::read(file.unwrap().path()).unwrap()).collect();
        files.sort();
        let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let program = scratch.join(format!("testbox-{}", &digest(&files.concat())[7..19]));
        if !program.exists() {
            let folder = tempfile::tempdir_in(scratch).unwrap();
            let mut rustc = Command::new(Path::new(env!("CARGO")).with_file_name("rustc"));
            rustc.args("--edition=2024 -Ctarget-feature=+crt-static -Cstrip=symbols -Cpanic=abort".split(' '));
            output(rustc.arg(source.join("main.rs")).arg("-o").arg(folder.path().join("testbox")), "").unwrap();
            std::fs::rename(folder.path().join("testbox"), &program).unwrap();
        }
        program
    });
    &BUILT
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes)))
}

/// Every blob and manifest of the image, by digest and by tag.
pub fn contents() -> &'static HashMap<String, Vec<u8>> {
    static CONTENTS: LazyLock<HashMap<String, Vec<u8>>> = LazyLock::new(|| {
        let mut archive = tar::Builder::new(Vec::new());
        archive.mode(tar::HeaderMode::Deterministic);
        archive.append_path_with_name(testbox(), "testbox").unwrap();
        let archive = archive.into_inner().unwrap();
        let mut layer = GzEncoder::new(Vec::new(), Compression::fast());
        layer.write_all(&archive).unwrap();
        let layer = layer.finish().unwrap();

        let mut contents = HashMap::new();
        for tag in ["1", "2"] {
            let mut store = |kind: &str, bytes: &[u8]| {
                contents.insert(digest(bytes), bytes.to_vec());
                value!({"mediaType": kind, "digest": digest(bytes), "size": bytes.len() as i64})
            };
            let config = value!({
                "os": "linux",
                "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
                "config": {"Entrypoint": ["/testbox"], "Cmd": ["serve", "8080"], "Env": [format!("VERSION={tag}")]},
                "rootfs": {"type": "layers", "diff_ids": [digest(&archive)]},
            });
            let manifest = value!({
                "schemaVersion": 2,
                "mediaType": MANIFEST_TYPE,
                "config": store("application/vnd.oci.image.config.v1+json", &config.to_json()),
                "layers": [store("application/vnd.oci.image.layer.v1.tar+gzip", &layer)],
            });
            store(MANIFEST_TYPE, &manifest.to_json());
            contents.insert(tag.into(), manifest.to_json());
        }
        contents
    });
    &CONTENTS
}
