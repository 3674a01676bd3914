use super::*;

fn drain(reader: &mut LogReader) -> String {
    let pieces = std::iter::repeat_with(|| reader.read().unwrap()).take_while(|piece| !piece.is_empty());
    String::from_utf8(pieces.flatten().collect()).unwrap()
}

fn read(path: &Path, options: Options) -> String {
    drain(&mut LogReader::open(path, options).unwrap())
}

#[test]
fn output_comes_back_as_written_and_options_narrow_it() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("0.log");
    let mut log = LogWriter::open(&path).unwrap();
    let long = "x".repeat(writer::MAX_ENTRY_TEXT * 2 + 5);
    log.write(Channel::Stdout, format!("{long}\n\nsplit ").as_bytes()).unwrap();
    log.write(Channel::Stderr, b"oops\n").unwrap();
    let since = Some(jiff::Timestamp::now());
    log.write(Channel::Stdout, b"line\nno end").unwrap();
    log.finish().unwrap();

    assert_eq!(read(&path, Options::default()), format!("{long}\n\noops\nsplit line\nno end"));
    assert_eq!(read(&path, Options { tail_lines: Some(2), ..Options::default() }), "split line\nno end");
    assert_eq!(read(&path, Options { tail_lines: Some(0), ..Options::default() }), "");
    assert_eq!(read(&path, Options { since, ..Options::default() }), "split line\nno end");
    assert_eq!(read(&path, Options { limit_bytes: Some(3), ..Options::default() }), "xxx");
    let stamped = read(&path, Options { timestamps: true, ..Options::default() });
    assert!(stamped.lines().all(|line| line.split(' ').next().unwrap().parse::<jiff::Timestamp>().is_ok()));
}

#[test]
fn a_follower_misses_nothing_across_rotations() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("0.log");
    let mut log = LogWriter::open(&path).unwrap();
    log.max_size = 100;
    let mut follower = LogReader::open(&path, Options::default()).unwrap();
    let (mut written, mut followed) = (String::new(), String::new());
    for number in 0..70 {
        written += &format!("{number}\n");
        log.write(Channel::Stdout, format!("{number}\n").as_bytes()).unwrap();
        if number % 7 == 6 {
            followed += &drain(&mut follower);
        }
    }
    assert_eq!(followed, written);
    assert_eq!(files::names_in(dir.path()).unwrap().len(), 5);
    assert_eq!(read(&path, Options { tail_lines: Some(5), ..Options::default() }), "65\n66\n67\n68\n69\n");
    remove(&path).unwrap();
    assert!(files::names_in(dir.path()).unwrap().is_empty());
}
