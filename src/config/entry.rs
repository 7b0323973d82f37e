//! One value of parsed TOML, read as the type that its key needs. Each error names the whole key.

use std::net::SocketAddr;

use toml::Spanned;
use toml::de::DeValue;

use super::nfs::parse_network;
use super::policy::check_quota;
use super::{Globs, Invalid, parse_address, parse_size};

/// A value, with the full name of its key.
#[derive(Clone)]
pub struct Entry<'a> {
    key: String,
    /// The last part of `key`.
    pub name: &'a str,
    /// Where the key stands in the text.
    offset: usize,
    pub value: &'a DeValue<'a>,
}

impl<'a> Entry<'a> {
    pub fn root(value: &'a DeValue<'a>) -> Self {
        Self {
            key: String::new(),
            name: "",
            offset: 0,
            value,
        }
    }

    /// Every key beneath this one, with its offset in the text.
    pub fn offsets(&self) -> Vec<(String, usize)> {
        let with_descendants = |child: Self| [child.offsets(), vec![(child.key, child.offset)]];
        let children = self.children().into_iter();
        children.flat_map(with_descendants).flatten().collect()
    }

    /// A table's or an array's entries, in the order written.
    pub fn children(&self) -> Vec<Self> {
        let child = |key, name, offset, value: &'a Spanned<DeValue>| Self {
            key,
            name,
            offset,
            value: value.get_ref(),
        };
        let dot = if self.key.is_empty() { "" } else { "." };
        let mut children = Vec::new();
        for (name, value) in self.value.as_table().into_iter().flatten() {
            let key = format!("{}{dot}{}", self.key, name.get_ref());
            children.push(child(
                key,
                name.get_ref().as_ref(),
                name.span().start,
                value,
            ));
        }
        for (index, value) in self.value.as_array().into_iter().flatten().enumerate() {
            let key = format!("{}[{index}]", self.key);
            children.push(child(key, self.name, value.span().start, value));
        }
        children.sort_by_key(|child| child.offset);
        children
    }

    pub fn invalid(&self, problem: impl Into<String>) -> Invalid {
        Invalid::new(&self.key, problem)
    }

    pub fn expected(&self, what: &str) -> Invalid {
        let found = self.value.type_str();
        let article = if found.starts_with(['a', 'i']) {
            "an"
        } else {
            "a"
        };
        self.invalid(format!("expected {what}, but found {article} {found}"))
    }

    pub fn table(&self, example: &str) -> Result<Vec<Self>, Invalid> {
        match self.value {
            DeValue::Table(_) => Ok(self.children()),
            _ => Err(self.expected(&format!("a table, like {example}"))),
        }
    }

    /// An array's entries. A lone value stands for an array of one.
    pub fn list(&self) -> Vec<Self> {
        match self.value {
            DeValue::Array(_) => self.children(),
            _ => vec![self.clone()],
        }
    }

    pub fn text(&self) -> Result<&'a str, Invalid> {
        (self.value.as_str()).ok_or_else(|| self.expected("text in quotes"))
    }

    pub fn parsed<T>(&self, parse: impl Fn(&str) -> Result<T, String>) -> Result<T, Invalid> {
        parse(self.text()?).map_err(|problem| self.invalid(problem))
    }

    pub fn switch(&self) -> Result<bool, Invalid> {
        (self.value.as_bool()).ok_or_else(|| self.expected("true or false"))
    }

    pub fn number<T: TryFrom<i128>>(&self, what: &str) -> Result<T, Invalid> {
        let digits = self.value.as_integer().ok_or_else(|| self.expected(what))?;
        let number = i128::from_str_radix(digits.as_str(), digits.radix()).ok();
        let number = number.and_then(|number| T::try_from(number).ok());
        number.ok_or_else(|| self.invalid(format!("{digits} is out of range; expected {what}")))
    }

    pub fn size(&self) -> Result<u64, Invalid> {
        match self.value.as_str() {
            Some(text) => parse_size(text).map_err(|problem| self.invalid(problem)),
            None => self.number("a size, like \"8GiB\""),
        }
    }

    pub fn quota(&self) -> Result<u64, Invalid> {
        check_quota(self.size()?).map_err(|problem| self.invalid(problem))
    }

    pub fn address(&self, port: u16) -> Result<SocketAddr, Invalid> {
        let expected = || self.expected(&format!("an address, like \"127.0.0.1:{port}\""));
        let text = self.value.as_str().ok_or_else(expected)?;
        parse_address(text, port).map_err(|problem| self.invalid(problem))
    }

    pub fn networks(&self) -> Result<Vec<ipnet::IpNet>, Invalid> {
        if self.list().is_empty() {
            let problem = "the list is empty; name a network, or leave this out for loopback alone";
            return Err(self.invalid(problem));
        }
        self.each(|network| network.parsed(parse_network))
    }

    pub fn globs(&self) -> Result<Globs, Invalid> {
        let texts = self.each(|glob| glob.text().map(String::from))?;
        texts
            .try_into()
            .map_err(|problem: String| self.invalid(problem))
    }

    pub fn each<T>(&self, read: impl Fn(&Self) -> Result<T, Invalid>) -> Result<Vec<T>, Invalid> {
        self.list().iter().map(read).collect()
    }
}
