//! The `namespace` function of chat templates. Its lists have `append` and `pop`, which Kimi's GGUF templates call.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, ErrorKind, State, Value};

/// Creates a namespace from `defaults`, in which each empty list can be modified.
pub fn create_namespace(defaults: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let namespace = minijinja::functions::namespace(defaults)?;
    let attributes = namespace.try_iter()?.map(|name| -> Result<_, Error> {
        let value = namespace.get_item(&name)?;
        let is_empty_list = value.kind() == ValueKind::Seq && !value.is_true();
        Ok((name, if is_empty_list { Value::from_object(MutableList::default()) } else { value }))
    });
    let attributes = [Value::from_pairs(attributes.collect::<Result<Vec<_>, _>>()?)];
    let (defaults,) = from_args(&attributes)?;
    minijinja::functions::namespace(defaults)
}

#[derive(Debug, Default)]
struct MutableList(Mutex<Vec<Value>>);

impl MutableList {
    fn lock_items(&self) -> MutexGuard<'_, Vec<Value>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Object for MutableList {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        self.lock_items().get(index.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.lock_items().len())
    }

    fn call_method(self: &Arc<Self>, _: &mut State, method: &str, arguments: &[Value]) -> Result<Value, Error> {
        let mut items = self.lock_items();
        match method {
            // Only strings can be appended, so that a list cannot contain itself.
            "append" => {
                let (item,): (&str,) = from_args(arguments)?;
                items.push(item.into());
                Ok(Value::from(()))
            }
            "pop" => {
                let (index,): (Option<usize>,) = from_args(arguments)?;
                let index = index.or(items.len().checked_sub(1)).filter(|&index| index < items.len());
                let index = index.ok_or_else(|| Error::new(ErrorKind::InvalidOperation, "pop index out of range"))?;
                Ok(items.remove(index))
            }
            _ => Err(ErrorKind::UnknownMethod.into()),
        }
    }
}
