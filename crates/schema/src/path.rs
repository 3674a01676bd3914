use std::fmt;

/// The way to a field, kept on the stack so that a walk which finds nothing wrong allocates nothing.
#[derive(Clone, Copy)]
pub enum Path<'a> {
    Root,
    Field(&'a Path<'a>, &'a str),
    Index(&'a Path<'a>, usize),
    Key(&'a Path<'a>, &'a str),
}

/// `spec.containers[0].resources.limits[cpu]`
impl fmt::Display for Path<'_> {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Root => Ok(()),
            Self::Field(Self::Root, name) => output.write_str(name),
            Self::Field(parent, name) => write!(output, "{parent}.{name}"),
            Self::Index(parent, index) => write!(output, "{parent}[{index}]"),
            Self::Key(parent, key) => write!(output, "{parent}[{key}]"),
        }
    }
}
