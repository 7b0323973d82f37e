//! Reads the stores' XML documents. Text comes through exactly, since white space in a key is part of it.

use quick_xml::Reader;
use quick_xml::escape::unescape;
use quick_xml::events::Event;

/// The stores' documents nest five deep. The limit bounds the memory that another can take.
const MAX_DEPTH: usize = 16;

/// Calls `each` at the end of every element below `root`, with its path from there (such as
/// `Contents/Key`) and its text. Fails unless the document is whole.
///
/// An attribute comes before its element, under a path such as `Blob/Name@Encoded`.
pub fn visit(
    document: &[u8],
    root: &str,
    mut each: impl FnMut(&str, String) -> Result<(), String>,
) -> Result<(), String> {
    let document = str::from_utf8(document).map_err(|error| error.to_string())?;
    let mut reader = Reader::from_str(document);
    reader.config_mut().expand_empty_elements = true;
    let mut path = String::new();
    // Where each open element starts in `path`.
    let mut open = Vec::new();
    let mut text = String::new();
    loop {
        match reader.read_event().map_err(|error| error.to_string())? {
            Event::Start(element) => {
                let name = element.local_name().into_inner();
                if open.len() == MAX_DEPTH || (open.is_empty() && name != root) {
                    return Err(format!("unexpected element <{name}>"));
                }
                open.push(path.len());
                if open.len() > 1 {
                    path.push('/');
                    path.push_str(name);
                    for attribute in element.attributes().flatten() {
                        let name = attribute.key.local_name().into_inner();
                        each(&format!("{}@{name}", &path[1..]), attribute.value.into())?;
                    }
                }
                text.clear();
            }
            Event::End(_) => {
                let Some(below_root) = path.strip_prefix('/') else {
                    return Ok(());
                };
                each(below_root, std::mem::take(&mut text))?;
                path.truncate(open.pop().unwrap_or_default());
            }
            Event::Text(part) => text.push_str(&part),
            Event::CData(part) => text.push_str(&part),
            Event::GeneralRef(name) => {
                let reference = format!("&{};", &*name);
                text.push_str(&unescape(&reference).map_err(|error| error.to_string())?);
            }
            Event::Eof => return Err(format!("no complete <{root}>")),
            _ => {}
        }
    }
}
