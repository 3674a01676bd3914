//! Controllers that keep true what authorization and admission rely on.

pub mod accounts;
pub mod aggregation;
pub mod disruption;
pub mod quota;
