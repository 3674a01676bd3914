use std::cmp::Ordering;

use super::{Outcome, or_fail};
use crate::{Result, Val, Val::*, eval::Machine, fail};

pub const SIGNATURES: &str = "
    .isSorted: list<dyn> -> bool
    .sum .min .max: list<T> -> T
    .indexOf .lastIndexOf: list<T> T -> int
    .sort .reverse .distinct: list<T> -> list<T>
    .slice: list<T> int int -> list<T>
    .flatten: list<dyn> -> list<dyn>
    .first .last: list<T> -> optional<T>
    lists.range: int -> list<int>
    sets.contains sets.equivalent sets.intersects: list<T> list<T> -> bool";

pub fn call(machine: &mut Machine, name: &str, arguments: &[Val]) -> Outcome {
    if let ("lists.range", [Int(end)]) = (name, arguments) {
        return machine.charge(end.unsigned_abs() as usize).map(|()| Some((0..*end).collect()));
    }
    let Some((mut items, rest)) = arguments.split_first().and_then(|(list, rest)| Some((list.items()?.to_vec(), rest)))
    else {
        return Ok(None);
    };
    machine.charge(items.len())?;
    let has = |list: &[Val], item: &Val| list.iter().any(|other| other.equals(item));
    let position = |at: Option<usize>| Int(at.map_or(-1, |at| at as i64));
    Ok(Some(match (name, rest) {
        (".isSorted", []) => Bool(items.is_sorted_by(|a, b| a.compare(b).is_some_and(Ordering::is_le))),
        (".sum", []) => match items.split_first() {
            Some((first, others)) => {
                others.iter().try_fold(first.clone(), |sum, item| super::call(machine, "+", &[sum, item.clone()]))?
            }
            None => Int(0),
        },
        (".min" | ".max" | ".sort", []) => {
            sort(&mut items, |item| item)?;
            match name {
                ".sort" => List(items.into()),
                _ => or_fail(if name == ".min" { items.first() } else { items.last() }, "the list is empty")?.clone(),
            }
        }
        (".indexOf", [wanted]) => position(items.iter().position(|item| item.equals(wanted))),
        (".lastIndexOf", [wanted]) => position(items.iter().rposition(|item| item.equals(wanted))),
        (".reverse", []) => items.into_iter().rev().collect(),
        (".first", []) => Val::optional(items.first().cloned()),
        (".last", []) => Val::optional(items.pop()),
        (".slice", [Int(start), Int(end)]) => {
            List(or_fail(items.get(*start as usize..*end as usize), "cannot slice outside the list")?.into())
        }
        (".flatten", []) => {
            items.into_iter().flat_map(|item| item.items().map_or(vec![item], |inner| inner.to_vec())).collect()
        }
        (".distinct", []) => {
            machine.charge(items.len() * items.len())?;
            items
                .iter()
                .enumerate()
                .filter(|(at, item)| !has(&items[..*at], item))
                .map(|(_, item)| item.clone())
                .collect()
        }
        (_, [other]) if name.starts_with("sets.") => {
            let others = other.items().unwrap_or_default();
            machine.charge(items.len() * others.len())?;
            let covers = |outer: &[Val], inner: &[Val]| inner.iter().all(|item| has(outer, item));
            Bool(match name {
                "sets.intersects" => others.iter().any(|item| has(&items, item)),
                _ => covers(&items, &others) && (name == "sets.contains" || covers(&others, &items)),
            })
        }
        _ => return Ok(None),
    }))
}

pub fn sort<T>(items: &mut [T], key: impl Fn(&T) -> &Val) -> Result<()> {
    let is_comparable =
        |item: &T| key(item).type_name() == key(&items[0]).type_name() && key(item).compare(key(item)).is_some();
    if !items.iter().all(is_comparable) {
        return fail("list elements must be comparable");
    }
    items.sort_by(|a, b| key(a).compare(key(b)).unwrap_or(Ordering::Equal));
    Ok(())
}
