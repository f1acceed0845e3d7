"""Running a module's Python on a symbolic input, with a record of everything that it reads.

Only code without side effects is understood, and none of the model's own code is called.
"""

import ast
import builtins
import inspect
import math
import operator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normkit._native import own_attributes
from normkit.torch._private import MODULE_GETATTR, MODULE_GETATTRIBUTE
from normkit.torch._scope import DATA, UNKNOWN, is_computed, is_data
from normkit.torch._source import parse
from normkit.torch._written.operations import Algebra, Shape, Term
from normkit.torch._written.polynomial import Atom, Mismatch

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
OPERATORS: dict[type, Any] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.IsNot: operator.is_not},
    **{ast.In: lambda part, whole: part in whole, ast.NotIn: lambda part, whole: part not in whole},
}
_PURE = (len, tuple, list, range, float, int, str, any, all, min, max, math.sqrt, math.prod)
_NEVER_TRUE = (torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_compiling)  # type: ignore[attr-defined]
_MISUSES = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_NAMESPACES = {torch: "", nn.functional: "", torch.linalg: "linalg_"}
_LOOKUPS = {"__getattr__": MODULE_GETATTR, "__getattribute__": MODULE_GETATTRIBUTE}
_SEQUENCES = (tuple, list, range, str, torch.Size, Shape)


class Child(NamedTuple):
    name: str


class Output(NamedTuple):
    """A value, and the module's children that it has been passed through."""

    term: Term
    following: tuple[str, ...]


class _Operation(NamedTuple):
    name: str
    first: tuple[Any, ...] = ()


class _Return(Exception):
    pass


class Interpreter:
    def __init__(self, module: nn.Module, x: Tensor) -> None:
        self.module, self.algebra, self._device = module, Algebra(x), x.device
        self.attributes: set[str] = set()
        """The names that it looked for on the instance."""
        self.constants: list[tuple[Any, str, Any]] = []
        """Each owner, attribute and value that it found elsewhere."""
        self.globals: list[tuple[dict[str, Any], str, Any]] = []
        self._frames: list[tuple[FunctionType, dict[str, Any]]] = []
        self._children = 0

    def run(self) -> Output:
        lookups = [self._constant(type(self.module), name) for name in _LOOKUPS]
        if lookups != list(_LOOKUPS.values()):
            raise Mismatch("it finds its attributes in its own way")
        try:
            result = self._call(self._attribute(self.module, "forward"), [self.algebra.input], {})
        except _MISUSES as error:
            raise Mismatch("it uses an operation in a way that is not followed") from error
        output = Output(result, ()) if isinstance(result, Term) else result
        if not isinstance(output, Output) or len(output.following) != self._children:
            raise Mismatch("it returns more than its norm")
        return output

    def _enter(self, function: FunctionType, args: list[Any], keywords: dict[str, Any]) -> Any:
        tree = parse(function)
        if tree is None or len(self._frames) > 8:
            raise Mismatch(f"`{function.__name__}` has no source")
        for name in ("__code__", "__defaults__"):
            self._constant(function, name)
        named = function.__kwdefaults__
        self.constants.append((function, "__kwdefaults__", named))
        self.globals += [(named, name, self._fixed(named[name])) for name in named] if named else []
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **keywords)
        bound.apply_defaults()
        self._frames.append((function, dict(bound.arguments)))
        try:
            self._block(tree.body)
        except _Return as returned:
            return returned.args[0]
        finally:
            self._frames.pop()
        return None

    def _block(self, body: list[ast.stmt]) -> None:
        for node in body:
            match node:
                case ast.Return(value) if value:
                    raise _Return(self._value(value))
                case ast.Assign([target], value) | ast.AnnAssign(target, _, value) if value:
                    self._assign(target, self._value(value))
                case ast.AugAssign(ast.Name(name) as target, op, value):
                    old = self._frames[-1][1][name]
                    new = self._binary(op, old, self._value(value))
                    self._assign(target, self._in_place(old, new, name))
                case ast.If(test, then, otherwise):
                    self._block(then if self._truth(test) else otherwise)
                case ast.Assert(test) if self._truth(test):
                    pass
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case _:
                    raise Mismatch(
                        f"it has a statement that is not followed, on line {node.lineno}"
                    )

    def _in_place(self, old: Any, new: Any, name: str = "") -> Any:
        """`new`, if changing `old` into it is the same as making it afresh."""
        if not isinstance(old, Term):
            return self._data(new) if isinstance(old, int | float) else self._data(old.__iadd__)
        others = [
            value
            for _, variables in self._frames
            for key, value in variables.items()
            if key != name or variables is not self._frames[-1][1]
        ]
        for value in others:
            others += value if isinstance(value, tuple | list) else ()
        is_shared = any(getattr(value, "memory", None) is old.memory for value in others)
        if is_shared or isinstance(old.memory, Atom) or new.axes != old.axes:
            raise Mismatch("it changes a tensor in place")
        return Term(new.value, old.axes, old.dtype)

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name) if name in self._frames[-1][0].__code__.co_varnames:
                self._frames[-1][1][name] = value
            case ast.Name(name) if name in self._frames[-1][0].__code__.co_cellvars:
                self._frames[-1][1][name] = value
            case ast.Tuple(parts) if type(value) in (tuple, list, Shape):
                for part, item in zip(parts, value, strict=True):
                    self._assign(part, item)
            case _:
                raise Mismatch("it stores a value")

    def _data(self, value: Any) -> Any:
        """`value`, if Python's own operators may see it."""
        if isinstance(value, tuple | list | range | Shape) and type(value) not in (Child, Output):
            parts = [self._data(part) for part in value]
            return parts if type(value) is list else tuple(parts)
        if type(value) not in (*DATA, slice):
            raise Mismatch("its path depends on a tensor's values, or on an object")
        return value

    def _sequence(self, value: Any) -> Any:
        if type(value) not in _SEQUENCES:
            raise Mismatch("it looks into an object that may change")
        return value

    def _truth(self, node: ast.expr) -> bool:
        return bool(self._data(self._value(node)))

    def _binary(self, op: ast.AST, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot) and (left is None or right is None):
            if _Operation in (type(left), type(right)):
                raise Mismatch("its path depends on a tensor's history")
            return OPERATORS[type(op)](left, right)
        if type(op) in _ARITHMETIC and Term in (type(left), type(right)):
            return self._call(
                self._attribute(left if type(left) is Term else right, ""), [op, left, right], {}
            )
        return OPERATORS[type(op)](self._data(left), self._data(right))

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._name(name)
            case ast.Attribute(owner, name):
                return self._attribute(self._value(owner), name)
            case ast.Tuple(parts):
                return tuple(self._values(parts))
            case ast.List(parts):
                return self._values(parts)
            case ast.Slice(first, last, step):
                return slice(
                    *(part and self._data(self._value(part)) for part in (first, last, step))
                )
            case ast.Subscript(owner, index):
                whole, key = self._value(owner), self._value(index)
                return (
                    self.algebra.index(whole, key)
                    if type(whole) is Term
                    else self._sequence(whole)[self._data(key)]
                )
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._binary(op, self._value(left), self._value(right))
            case ast.UnaryOp(ast.USub(), operand):
                return self._binary(ast.Mult(), self._value(operand), -1)
            case ast.UnaryOp(ast.Not(), operand):
                return not self._truth(operand)
            case ast.BoolOp(op, [*firsts, last]):
                found = (self._data(self._value(first)) for first in firsts)
                decided = next((v for v in found if bool(v) == isinstance(op, ast.Or)), UNKNOWN)
                return self._value(last) if decided is UNKNOWN else decided
            case ast.IfExp(test, then, otherwise):
                return self._value(then if self._truth(test) else otherwise)
            case ast.GeneratorExp(item, [loop]) | ast.ListComp(item, [loop]) if not loop.ifs:
                return [
                    self._with(loop.target, one, item) for one in self._data(self._value(loop.iter))
                ]
            case ast.Call(callee, args, keywords) if all(keyword.arg for keyword in keywords):
                function, given = self._value(callee), self._values(args)
                return self._call(
                    function, given, {str(k.arg): self._value(k.value) for k in keywords}
                )
        raise Mismatch(f"it has an expression that is not followed, on line {node.lineno}")

    def _values(self, nodes: list[ast.expr]) -> list[Any]:
        return [
            value
            for node in nodes
            for value in (
                self._sequence(self._value(node.value))
                if type(node) is ast.Starred
                else [self._value(node)]
            )
        ]

    def _with(self, target: Any, value: Any, node: ast.expr) -> Any:
        function, variables = self._frames[-1]
        self._frames.append((function, {**variables, target.id: value}))
        try:
            return self._value(node)
        finally:
            self._frames.pop()

    def _name(self, name: str) -> Any:
        function, variables = self._frames[-1]
        if name in variables:
            return variables[name]
        if name in function.__code__.co_freevars:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            return self._constant(cell, "cell_contents")
        found = function.__globals__.get(name, UNKNOWN)
        self.globals.append((function.__globals__, name, found))
        return vars(builtins)[name] if found is UNKNOWN else self._fixed(found)

    def _constant(self, owner: Any, name: str) -> Any:
        self.constants.append((owner, name, getattr(owner, name)))
        return self._fixed(self.constants[-1][2])

    def _fixed(self, value: Any) -> Any:
        if isinstance(value, list | dict | set | Tensor):
            raise Mismatch("it reads something outside the module that may change")
        for part in value if isinstance(value, tuple) else ():
            self._fixed(part)
        return value

    def _attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Term:
            facts = {"dtype": owner.dtype, "ndim": len(owner.axes), "device": self._device}
            if name in facts or name == "shape":
                return facts.get(name, Shape(self.algebra, owner.axes))
            return _Operation(name, (owner,))
        if owner is self.module:
            return self._own(name)
        if isinstance(owner, ModuleType) or type(owner) in (torch.dtype, torch.device):
            found = (
                self._constant(owner, name)
                if isinstance(owner, ModuleType)
                else getattr(owner, name)
            )
            is_torchs = str(getattr(found, "__module__", "")).startswith("torch")
            is_operation = owner in _NAMESPACES and callable(found) and is_torchs
            is_own = is_operation and not hasattr(found, "__wrapped__")
            return _Operation(_NAMESPACES[owner] + name) if is_own else found
        raise Mismatch(f"it reads `{name}` of another object")

    def _own(self, name: str) -> Any:
        self.attributes.add(name)
        [found], kind = own_attributes(self.module, (name,), UNKNOWN), type(self.module)
        inherited = inspect.getattr_static(kind, name, UNKNOWN)
        if is_computed(inherited) or isinstance(inherited, classmethod):
            raise Mismatch(f"`{name}` is computed")
        if found is UNKNOWN:
            found = self._constant(kind, name)
            return MethodType(found, self.module) if type(inherited) is FunctionType else found
        if name not in vars(self.module):
            # The class comes before the tables of parameters, buffers and children.
            self.constants.append((kind, name, getattr(kind, name, UNKNOWN)))
            if inherited is not UNKNOWN:
                raise Mismatch(f"its class hides `{name}`")
        if isinstance(found, nn.Module):
            return Child(name)
        if type(found) in (Tensor, nn.Parameter) and found.is_floating_point():
            return self.algebra.tensor(name, found)
        if not is_data(tuple(found) if type(found) is list else found):
            raise Mismatch(f"`{name}` is neither a plain tensor nor a setting")
        return found

    def _call(self, callee: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
        if type(callee) is _Operation:
            return self._operate(callee, args, keywords)
        if type(callee) is Child and len(args) == 1 and not keywords:
            term, following = (args[0], ()) if type(args[0]) is Term else args[0]
            self._children += 1
            return Output(term, (*following, callee.name))
        if any(callee is never for never in _NEVER_TRUE):
            return False
        if callee is len and type(args[0]) is Shape:
            return len(args[0])
        if any(callee is pure for pure in _PURE):
            return callee(*map(self._data, args), **keywords)
        if type(callee) is MethodType and callee.__self__ is self.module:
            callee, args = callee.__func__, [self.module, *args]
        if type(callee) is not FunctionType:
            raise Mismatch(f"it calls `{getattr(callee, '__name__', type(callee).__name__)}`")
        return self._enter(callee, args, keywords)

    def _operate(self, callee: _Operation, args: list[Any], keywords: dict[str, Any]) -> Any:
        name, first = callee
        if not name:
            op, *args = args
            name, first = _ARITHMETIC[type(op)], ()
            self._constant(Tensor, "__truediv__" if name == "div" else f"__{name}__")
        elif first:
            method = self._constant(Tensor, name)
            if type(method) is FunctionType and method.__globals__ is not Tensor.norm.__globals__:
                raise Mismatch(f"`Tensor.{name}` has been replaced")
        spelt = {"axis": "dim", "keepdims": "keepdim"}
        keywords = {spelt.get(key, key): value for key, value in keywords.items()}
        result = self.algebra.operation(name.removesuffix("_"))(*first, *args, **keywords)
        return self._in_place((*first, *args)[0], result) if name.endswith("_") else result
