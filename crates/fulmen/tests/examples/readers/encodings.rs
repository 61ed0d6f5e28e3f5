//! The encodings that the manual lists, and bytes that are no text.

use fulmen::files::read_text;

use crate::process::Scratch;

fn read(bytes: impl AsRef<[u8]>) -> Result<String, String> {
    read_text(Scratch::new().write("a.txt", bytes)).map_err(|error| error.to_string())
}

#[test]
fn unicode_is_read_with_and_without_a_byte_order_mark() {
    for text in ["", "7", "5.1,4.9,0\n4.7,3.2,1\n", "BMI,né,€\n", "a 一二三 Привет 🌩\n", "\u{1b}(B\u{1b}[m"]
    {
        for saved in [text.to_owned(), format!("\u{feff}{text}")] {
            assert_eq!(read(&saved).as_deref(), Ok(text));
            for unit in [u16::to_le_bytes, u16::to_be_bytes] {
                assert_eq!(read(Vec::from_iter(saved.encode_utf16().flat_map(unit))).as_deref(), Ok(text));
            }
        }
    }
}

#[test]
fn windows_1252_is_read_however_late_it_shows() {
    for (saved, text) in [
        (&b"Gr\xf6\xdfe\n"[..], "Größe\n"),
        (b"\xa35, na\xefve\n", "£5, naïve\n"),
        (b"\x93cr\xe8me\x94 \x96 3 \x80\n", "“crème” – 3 €\n"),
    ] {
        assert_eq!(read(saved).as_deref(), Ok(text));
        let late = read([&b"1,2\n".repeat(1 << 19), saved].concat()).unwrap();
        assert_eq!(&late[1 << 21..], text);
    }
}

#[test]
fn another_legacy_encoding_is_not_taken_for_windows_1252() {
    let saved =
        b"\xe4\xee\xe1\xf0\xfb\xe9 \xe4\xe5\xed\xfc, \xe4\xee\xf0\xee\xe3\xe8\xe5 \xe4\xf0\xf3\xe7\xfc\xff";
    assert_eq!(read(saved).as_deref(), Ok("добрый день, дорогие друзья"));
}

#[test]
fn what_is_no_whole_text_is_refused() {
    for saved in [&b"\xff\xfea\0b"[..], b"\xff\xfe\0\0a\0\0\0", b"\xff\xfe\0\xd8a\0", b"ab\0c"] {
        assert!(read(saved).unwrap_err().contains("UTF-8"), "{saved:?}");
    }
}

#[test]
fn utf_8_that_was_cut_inside_a_character_stays_utf_8() {
    assert_eq!(read(&"Größe €".as_bytes()[..10]).as_deref(), Ok("Größe \u{fffd}"));
}
