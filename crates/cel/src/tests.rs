use std::sync::Arc;

use skeg_api::value;

use super::*;

fn run(source: &str) -> Result<bool> {
    let tags = Type::Set(Arc::new(Type::STRING));
    let declared = Type::object([
        ("max-size", Type::INT),
        ("namespace", Type::STRING),
        ("ratio", Type::DOUBLE),
        ("absent", Type::INT),
        ("at", Type::TIMESTAMP),
        ("tags", tags),
        ("any", Type::Dyn),
    ]);
    let object = value!({"max-size": 3, "namespace": "ns", "ratio": 2, "at": "2025-01-02T03:04:05Z", "tags": ["a", "b"], "any": {"list": [{"n": 1}, {"n": 2}]}});
    let scope = Scope { variables: &[("self", Val::of(&object, &declared))], authorize: None };
    Program::compile_to(source, &[("self", declared)], &Type::BOOL)?.holds(&scope, &mut Budget::default())
}

#[test]
fn these_hold() {
    let cases = r#"
        1 + 2 * 3 - -4 == 11 && 7 / 2 == 3 && 7 % 4 == 3 && 1u < 2 && 0x10 == 16 && 1.5e1 == 15.0 && !false
        self.max__dash__size == 3 && self.__namespace__ == 'ns' && self.ratio / 4.0 == 0.5
        !has(self.absent) && has(self.any.list) && self.?absent.orValue(9) == 9 && self.any.?x.y.orValue(1) == 1
        self.absent == 1 || true
        (false && self.absent == 1) == false
        self.tags == ['b', 'a'] && 'a' in self.tags && 'list' in self.any && ['a', 'b'] != ['b', 'a']
        self.any.list.all(x, x.n > 0) && self.any.list.exists_one(x, x.n == 2) && self.any.list.map(x, x.n).sum() == 3
        [1, 2, 3].filter(x, x > 1) == [2, 3] && [1, 2].map(x, x > 1, x * 2) == [4] && {'a': 1}.all(k, v, k == 'a' && v == 1)
        [3, 1, 2].sort() == [1, 2, 3] && [1, 1, 2].distinct().size() == 2 && [[1], [2]].flatten().max() == 2 && ['bb', 'a'].sortBy(s, size(s))[0] == 'a'
        sets.contains([1, 2], [2]) && !sets.intersects([1], [2]) && [?optional.none(), 1] == [1] && {'a': 1}[?'b'].hasValue() == false
        'héllo'.size() == 5 && 'héllo'.substring(1, 3) == 'él' && 'a/b'.split('/')[1] == 'b' && 'abab'.lastIndexOf('ab') == 2
        'Ab'.lowerAscii().matches('^[a-z]+$') && !'é'.matches(r'^\w$') && 'a1b22'.findAll('\\d+') == ['1', '22'] && "\u0041\x42" == '''AB'''
        '%s has %d (%.1f%%)'.format(['x', 2, 0.25]) == 'x has 2 (0.2%)' && ['a', 'b'].join('-') == 'a-b'
        int('12') == 12 && string(1.5) == '1.5' && type(self.any.list) == list && type(1) != string && bytes('a') == b'a'
        self.at + duration('1h30m') > timestamp('2025-01-02T04:00:00Z') && self.at.getHours('+02:00') == 5 && duration('90s').getMinutes() == 1
        quantity('512Mi').isLessThan(quantity('1G')) && quantity('1k').add(1).asInteger() == 1001 && !isQuantity('lots')
        cidr('10.0.0.0/8').containsIP('10.1.2.3') && ip('::1').isLoopback() && !isIP('1.2.3') && cidr('10.1.2.3/8').masked() == cidr('10.0.0.0/8')
        url('https://a.example:8443/p?k=1&k=2').getHostname() == 'a.example' && url('/p?k=1&k=2').getQuery()['k'] == ['1', '2'] && !isURL('a b')
        semver('1.2.3-rc.2').isLessThan(semver('1.2.3-rc.10')) && semver('v1.2', true).patch() == 0 && !isSemver('1.2')
        format.dns1123Label().validate('A').hasValue() && !format.named('uuid').value().validate('123e4567-e89b-12d3-a456-426614174000').hasValue()
        '{a}[x]'.matches('^{a}[[]x]$') && 'a-'.matches(r'^[\w-.]+$') && 'é'.matches(r'^\p{L}$') // Go's dialect"#;
    cases.lines().skip(1).for_each(|source| assert_eq!(run(source), Ok(true), "{source}"));
}

#[test]
fn these_do_not_compile() {
    let deep = format!("{}1{} == 1", "(".repeat(5000), ")".repeat(5000));
    let long = format!("1{} == 1", " + 1".repeat(5000));
    for source in [
        "self.other > 0",
        "self.ratio + 1 > 0",
        "1 + 1",
        "other",
        "1 <",
        "'a",
        "self.tags.all(t, t)",
        "nothing(1)",
        "1 == 'a'",
        &deep,
        &long,
    ] {
        assert!(matches!(run(source), Err(Error::Compile(_))), "{source}");
    }
}

#[test]
fn these_fail_as_they_run() {
    assert_eq!(run("self.absent == 1"), fail("no such key: absent"));
    assert_eq!(run("9223372036854775807 + 1 > 0"), fail("integer overflow"));
    assert_eq!(run("[1][1] == 1"), fail("index out of bounds: 1"));
    let doubling = format!("['x']{} != []", ".map(s, s + s)".repeat(60));
    let sharing = format!("[[1]]{} == []", ".map(l, [l, l])".repeat(50));
    for source in ["lists.range(2000).all(a, lists.range(2000).all(b, true)) || true", &doubling, &sharing] {
        assert_eq!(run(source), Err(Error::Cost), "{source}");
    }
}

#[test]
fn chains_on_brackets_count_as_nesting() {
    for link in ["+1", ".a"] {
        let source = (0..30).fold("1".to_owned(), |inner, round| format!("({inner}){}", link.repeat(90 + round)));
        assert!(parser::parse(&source).is_err_and(|problem| problem.contains("levels deep")));
    }
}

#[test]
fn compiling_patterns_costs() {
    let patterns: Vec<_> = (0..40).map(|number| format!("r'\\pL{{10}}{number}'")).collect();
    assert!(matches!(run(&format!("[{}].all(p, !'a'.matches(p))", patterns.join(","))), Err(Error::Cost)));
}
