//! `skeg image`.

use std::fs::File;
use std::io::IsTerminal;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use indicatif::{DecimalBytes, ProgressBar, ProgressStyle};
use skeg_runtime::image::{Images, Registries};

use crate::agent::NODE_FOLDER;
use crate::data::{Location, is_root};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Add the images of a `docker save` or OCI archive to this machine's node
    Import {
        /// A tar file, compressed or not; - is standard input
        archive: PathBuf,
        /// The image's name, in place of the one in the archive
        #[arg(long)]
        name: Option<String>,
    },
    /// List the images on this machine's node
    List,
}

pub fn run(command: Command, data: &Location) -> Result<()> {
    ensure!(is_root(), "a node's images belong to root; use sudo");
    let images = Images::open(&data.path()?.join(NODE_FOLDER), Registries::default())?;
    match command {
        Command::Import { archive, name } => import(&images, &archive, name.as_deref()),
        Command::List => list(&images),
    }
}

fn import(images: &Images, archive: &std::path::Path, name: Option<&str>) -> Result<()> {
    let is_piped = archive.as_os_str() == "-";
    ensure!(
        !(is_piped && std::io::stdin().is_terminal()),
        "no archive is piped in; try `docker save IMAGE | skeg image import -`"
    );
    let file = File::open(if is_piped { "/dev/stdin".as_ref() } else { archive });
    let file = file.with_context(|| format!("cannot open {}", archive.display()))?;
    let bar = ProgressBar::new(file.metadata()?.len());
    let template = if bar.length() > Some(0) { "{msg} {wide_bar} {bytes}/{total_bytes}" } else { "{msg} {bytes}" };
    let bar = bar.with_style(ProgressStyle::with_template(template)?).with_message("Reading");
    let unpacking = |done: u64, total: u64| {
        bar.set_message("Unpacking");
        bar.set_length(total);
        bar.set_position(done);
    };
    let imported = images.import(bar.wrap_read(file), name, &unpacking);
    bar.finish_and_clear();
    imported?.iter().flat_map(|image| &image.names).for_each(|name| println!("imported {name}"));
    Ok(())
}

fn list(images: &Images) -> Result<()> {
    let (images, mut rows) = (images.list()?, Vec::new());
    for image in images.iter() {
        let tags: Vec<_> = image.names.iter().filter(|name| !name.contains('@')).map(String::as_str).collect();
        let names = if tags.is_empty() { vec![image.names.first().map_or("<none>", String::as_str)] } else { tags };
        rows.extend(names.into_iter().map(|name| (name, &image.id.hex()[..12], DecimalBytes(image.size).to_string())));
    }
    rows.sort();
    rows.insert(0, ("NAME", "ID", "SIZE".into()));
    let width = rows.iter().map(|(name, ..)| name.len()).max().unwrap_or(0);
    rows.iter().for_each(|(name, id, size)| println!("{name:width$}   {id:12}   {size}"));
    Ok(())
}
