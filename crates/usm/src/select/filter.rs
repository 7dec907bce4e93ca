//! Reading device filters.

use crate::{DeviceType, Error, Result};

/// The longest filter, in bytes.
const MAX_LEN: usize = 1024;

/// One `backend:type:index`, where `None` matches anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Term {
    pub(super) backend: Option<&'static str>,
    pub(super) device_type: Option<DeviceType>,
    pub(super) index: Option<usize>,
}

impl Term {
    pub(super) fn admits(&self, backend: &str, device_type: DeviceType) -> bool {
        self.backend.is_none_or(|name| name == backend)
            && self.device_type.is_none_or(|wanted| wanted == device_type)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Filter {
    /// In order of preference, and never empty.
    pub(super) wanted: Vec<Term>,
    pub(super) excluded: Vec<Term>,
}

impl Filter {
    /// Reads a filter in which `backends` are the known names.
    pub(super) fn parse(text: &str, backends: &[&'static str]) -> Result<Self> {
        if text.len() > MAX_LEN {
            return Err(Error::InvalidFilter(format!(
                "a device filter may have at most {MAX_LEN} bytes"
            )));
        }
        let refuse =
            |cause: String| Error::InvalidFilter(format!("in the device filter {text:?}: {cause}"));
        let mut filter = Self::default();
        let mut previous = "";
        for source in text
            .split(',')
            .map(str::trim)
            .filter(|_| !text.trim().is_empty())
        {
            if let Some((stem, index)) = previous.rsplit_once(':')
                && is_number(index.trim())
                && is_number(source)
            {
                let [previous, stem] = [previous, stem].map(str::escape_debug);
                return Err(refuse(format!(
                    "`{source}` after `{previous}` can be read in two ways; write `{stem}:{source}` or `*:{source}`"
                )));
            }
            match source.strip_prefix('!') {
                Some(source) => filter
                    .excluded
                    .push(parse_term(source, backends).map_err(refuse)?),
                None => filter
                    .wanted
                    .push(parse_term(source, backends).map_err(refuse)?),
            }
            previous = source;
        }
        if filter.wanted.is_empty() {
            filter.wanted.push(Term::default());
        }
        Ok(filter)
    }
}

fn is_number(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit())
}

fn parse_term(source: &str, backends: &[&'static str]) -> Result<Term, String> {
    let words: Vec<_> = source.split(':').map(str::trim).collect();
    if words.iter().all(|word| word.is_empty()) {
        return Err("a term is empty; write `*` for any device".into());
    }
    let mut term = Term::default();
    // The first of the three parts that the next word may be.
    let mut next = 0;
    for word in words {
        let name = word.to_ascii_lowercase().replace('-', "_");
        let part = if name.is_empty() || name == "*" {
            next
        } else if let Some(backend) = backends.iter().find(|backend| **backend == name) {
            term.backend = Some(backend);
            0
        } else if let Some(device_type) = DeviceType::ALL
            .into_iter()
            .find(|known| known.name() == name)
        {
            term.device_type = Some(device_type);
            1
        } else if is_number(&name) {
            term.index = Some(
                name.parse()
                    .map_err(|_| format!("the index {name} is too large"))?,
            );
            2
        } else {
            let types = DeviceType::ALL.map(DeviceType::name).join(", ");
            return Err(format!(
                "{word:?} is not a backend ({}), a type ({types}) or an index",
                backends.join(", ")
            ));
        };
        if part < next || part > 2 {
            return Err(format!("{source:?} is not of the form backend:type:index"));
        }
        next = part + 1;
    }
    Ok(term)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Filter> {
        Filter::parse(text, &["cuda", "level_zero", "opencl"])
    }

    fn term(
        backend: Option<&'static str>,
        device_type: Option<DeviceType>,
        index: Option<usize>,
    ) -> Term {
        Term {
            backend,
            device_type,
            index,
        }
    }

    #[test]
    fn each_part_is_optional() {
        let (cuda, gpu) = (Some("cuda"), Some(DeviceType::Gpu));
        for (text, expected) in [
            ("", Term::default()),
            (" \t", Term::default()),
            ("*", Term::default()),
            ("cuda", term(cuda, None, None)),
            ("cuda:*", term(cuda, None, None)),
            ("cuda:1", term(cuda, None, Some(1))),
            ("cuda::1", term(cuda, None, Some(1))),
            ("*:gpu", term(None, gpu, None)),
            ("2", term(None, None, Some(2))),
            (" CUDA : Gpu : 0\r\n", term(cuda, gpu, Some(0))),
            ("Level-Zero", term(Some("level_zero"), None, None)),
        ] {
            assert_eq!(
                parse(text).unwrap(),
                Filter {
                    wanted: vec![expected],
                    excluded: vec![]
                },
                "{text:?}"
            );
        }
    }

    #[test]
    fn exclusions_alone_leave_the_rest() {
        let excluded = vec![term(Some("opencl"), None, None)];
        assert_eq!(
            parse("!opencl").unwrap(),
            Filter {
                wanted: vec![Term::default()],
                excluded
            }
        );
    }

    #[test]
    fn mistakes_name_their_cause() {
        for (text, cause) in [
            ("cud", "\"cud\" is not a backend"),
            ("cudart", "\"cudart\" is not a backend"),
            ("cuda:-1", "\"-1\" is not"),
            ("cuda:0,1", "write `cuda:1` or `*:1`"),
            ("gpu:cuda", "not of the form"),
            ("cuda:0:1", "not of the form"),
            ("*:*:*:*", "not of the form"),
            ("cuda,", "empty"),
            ("!", "empty"),
            (":", "empty"),
            ("cuda:99999999999999999999999", "too large"),
            (&"cuda,".repeat(300), "at most 1024 bytes"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{text:?}: {error}");
        }
    }

    /// Every part of every term written out.
    fn spelled(filter: &Filter) -> String {
        let spell = |sign: &str, term: &Term| {
            let device_type = term.device_type.map_or("*", DeviceType::name);
            let index = term.index.map_or("*".into(), |index| index.to_string());
            format!(
                "{sign}{}:{device_type}:{index}",
                term.backend.unwrap_or("*")
            )
        };
        let wanted = filter.wanted.iter().map(|term| spell("", term));
        let excluded = filter.excluded.iter().map(|term| spell("!", term));
        Vec::from_iter(wanted.chain(excluded)).join(",")
    }

    proptest::proptest! {
        #![proptest_config(crate::seeded::config())]

        #[test]
        fn a_filter_is_refused_in_plain_text_or_means_one_thing(
            text in r"(cuda|Level-Zero|gpu|CPU|[0-9]{1,2}|[0-9]{20}|[:,]|[:,]|[*!]|[ \t\n]|(?s:.)){0,8}",
        ) {
            match parse(&text) {
                Ok(filter) => assert_eq!(parse(&spelled(&filter)).unwrap(), filter),
                Err(Error::InvalidFilter(why)) => assert!(!why.contains(char::is_control), "{why}"),
                Err(error) => panic!("{error}"),
            }
        }

        #[test]
        fn an_ambiguous_index_is_refused_in_plain_text(text in r"cuda\s?:\s?0\s?,\s?1") {
            let why = parse(&text).unwrap_err().to_string();
            assert!(why.contains("two ways") && !why.contains(char::is_control), "{why:?}");
        }
    }
}
