//! Reads the struct descriptors that Go's `reflect` package keeps in an amd64 executable.
//!
//! They hold the wire facts that OpenAPI leaves out: protobuf numbers, inlined structs, and whether a zero value
//! differs from an absent one.

use elf::{ElfBytes, abi, endian::LittleEndian};

use crate::Result;

const KIND_MASK: u8 = 0x1f;
const HAS_PACKAGE: u8 = 1;
const HAS_EXTRA_STAR: u8 = 2;
const HEADER_BYTES: usize = 48;
const FIELD_BYTES: usize = 24;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Bool,
    Int32,
    Int64,
    Byte,
    Float,
    Map,
    Pointer,
    Slice,
    String,
    Struct,
    Other,
}

/// The relocated section that holds the descriptors.
pub struct Image {
    address: usize,
    bytes: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Type<'a> {
    image: &'a Image,
    offset: usize,
}

pub struct Field<'a> {
    pub kind: Type<'a>,
    tags: &'a str,
}

impl Image {
    pub fn read(executable: &[u8]) -> Result<Self> {
        let file = ElfBytes::<LittleEndian>::minimal_parse(executable)?;
        let section = file.section_header_by_name(".data.rel.ro")?.ok_or("not a position-independent Go program")?;
        let (address, mut bytes) = (usize::try_from(section.sh_addr)?, file.section_data(&section)?.0.to_vec());
        let relocations = file.section_header_by_name(".rela")?.ok_or("the program has no relocations")?;
        for relocation in file.section_data_as_relas(&relocations)?.filter(|r| r.r_type == abi::R_X86_64_RELATIVE) {
            let place = usize::try_from(relocation.r_offset)?.checked_sub(address);
            if let Some(word) = place.and_then(|at| bytes.get_mut(at..at + 8)) {
                word.copy_from_slice(&relocation.r_addend.to_le_bytes());
            }
        }
        Ok(Self { address, bytes })
    }

    /// Every named struct. Descriptors are not indexed, so each aligned offset is tried.
    pub fn structs(&self) -> impl Iterator<Item = Type<'_>> {
        (0..self.bytes.len())
            .step_by(8)
            .map(|offset| Type { image: self, offset })
            .filter(|found| found.kind() == Kind::Struct && found.package().is_some() && found.name().is_some())
    }

    fn number<const N: usize>(&self, offset: usize) -> Option<usize> {
        Some(self.bytes.get(offset..offset + N)?.iter().rev().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
    }

    fn pointer(&self, offset: usize) -> Option<usize> {
        self.number::<8>(offset)?.checked_sub(self.address)
    }

    /// A length-prefixed string, and the offset after it.
    fn text(&self, offset: usize) -> Option<(&str, usize)> {
        let (length, start) = match self.number::<1>(offset)? {
            short @ ..0x80 => (short, offset + 1),
            low => (low & 0x7f | self.number::<1>(offset + 1)? << 7, offset + 2),
        };
        Some((str::from_utf8(self.bytes.get(start..start + length)?).ok()?, start + length))
    }
}

impl<'a> Type<'a> {
    pub fn kind(self) -> Kind {
        match self.image.bytes.get(self.offset + 23).map(|kind| kind & KIND_MASK) {
            Some(1) => Kind::Bool,
            Some(5) => Kind::Int32,
            Some(2 | 6) => Kind::Int64,
            Some(8) => Kind::Byte,
            Some(14) => Kind::Float,
            Some(21) => Kind::Map,
            Some(22) => Kind::Pointer,
            Some(23) => Kind::Slice,
            Some(24) => Kind::String,
            Some(25) => Kind::Struct,
            _ => Kind::Other,
        }
    }

    fn has(self, flag: u8) -> bool {
        self.image.bytes.get(self.offset + 20).is_some_and(|flags| flags & flag != 0)
    }

    /// The name without its package.
    pub fn name(self) -> Option<&'a str> {
        let (full, _) = self.image.text(self.image.number::<4>(self.offset + 40)? + 1)?;
        let full = if self.has(HAS_EXTRA_STAR) { full.strip_prefix('*')? } else { full };
        let (package, name) = full.split_once('.')?;
        package.chars().all(char::is_alphanumeric).then_some(name)
    }

    /// The import path of a struct.
    pub fn package(self) -> Option<&'a str> {
        let name = self.image.number::<4>(self.offset + HEADER_BYTES + 32).filter(|_| self.has(HAS_PACKAGE))?;
        Some(self.image.text(name + 1)?.0).filter(|path| path.starts_with("k8s.io/"))
    }

    /// What a pointer, slice or map holds.
    pub fn element(self) -> Option<Self> {
        let skipped_key = if self.kind() == Kind::Map { 8 } else { 0 };
        Some(Self { offset: self.image.pointer(self.offset + HEADER_BYTES + skipped_key)?, ..self })
    }

    pub fn fields(self) -> Option<Vec<Field<'a>>> {
        let count = self.image.number::<8>(self.offset + HEADER_BYTES + 16)?;
        let field = |index| {
            let at = self.image.pointer(self.offset + HEADER_BYTES + 8)? + index * FIELD_BYTES;
            let name = self.image.pointer(at)?;
            let has_tags = self.image.number::<1>(name)? & 2 != 0;
            let tags = if has_tags { self.image.text(self.image.text(name + 1)?.1)?.0 } else { "" };
            Some(Field { kind: Self { offset: self.image.pointer(at + 8)?, ..self }, tags })
        };
        (0..count).map(field).collect()
    }
}

impl<'a> Field<'a> {
    /// The comma-separated parts of one struct tag.
    pub fn tag(&self, key: &str) -> Vec<&'a str> {
        let value = self.tags.split_once(&format!("{key}:\"")).and_then(|(_, rest)| rest.split('"').next());
        value.map(|parts| parts.split(',').collect()).unwrap_or_default()
    }
}
