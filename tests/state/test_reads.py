"""Each way of reading Python state is followed: by a guard, or else by running eagerly."""

import importlib
import types

import pytest
import torch
from state.reference import Traced

MODULES = """abc collections contextvars copy dataclasses enum functools heapq itertools logging
    math operator sys threading torch types weakref"""
NAMES = {name: importlib.import_module(name) for name in MODULES.split()}
NAMES |= {"NS": types.SimpleNamespace, "np": importlib.import_module("numpy")}
BOX = "class Box:\n def __init__(self, v): self.v = v\n"

# Set-up, an expression that gives a number, and a change that alters it. The code has no source
# file, as in a REPL.
GUARDED = {
    "builtin shadowed": ("", "abs(-1)", "abs = lambda v: 5"),
    "global by name": ("a = 1", "globals()['a']", "a = 2"),
    "list item": ("a = [1, 2]", "a[-1]", "a.append(3)"),
    "list slice": ("a = [1, 2, 3]", "sum(a[1:])", "a[2] = 7"),
    "list length": ("a = [1]", "len(a)", "a.append(1)"),
    "list truth": ("a = []", "1 if a else 2", "a.append(1)"),
    "list negation": ("a = []", "not a", "a.append(1)"),
    "list or": ("a = []", "len(a or 'xy')", "a.append(1)"),
    "list sum": ("a = [1]", "(a + [2])[0]", "a[0] = 4"),
    "list product": ("a = [1]", "(a * 2)[1]", "a[0] = 4"),
    "nested comparison": ("a = [[1]]", "a == [[1]]", "a[0][0] = 2"),
    "comparison through a new list": ("a = [1]", "[a] == [[1]]", "a[0] = 2"),
    "membership": ("a = [[1]]", "[2] in a", "a[0][0] = 2"),
    "loop": ("a = [1, 2]", "sum([v for v in a])", "a[0] = 4"),
    "unpacking": ("a = [1, 2]\ndef g():\n p, *q = a\n return p", "g()", "a[0] = 4"),
    "star call": ("a = [1, 2]", "(lambda p, q: p)(*a)", "a[0] = 4"),
    "star display": ("a = [1, 2]", "[*a][0] + len({*a})", "a[0] = 4"),
    "keyword call": ("a = {'p': 1}", "(lambda p: p)(**a)", "a['p'] = 4"),
    "f-string": ("a = [[1]]", "len(f'{a}')", "a[0][0] = 100"),
    "f-string conversion": ("a = [[1]]", "len(f'{a!r:>2}')", "a[0][0] = 100"),
    "percent": ("a = {'p': [1]}", "len('%(p)s' % a)", "a['p'][0] = 100"),
    "join": ("a = ['x']", "len(''.join(a))", "a[0] = 'xy'"),
    "pairs": ("a = [['p', 1]]", "dict(a)['p']", "a[0][1] = 2"),
    "zip": ("a = [[1], [2]]", "next(zip(*a))[1]", "a[1][0] = 5"),
    "zip of a generator": ("a = [[1], [2]]", "next(zip(*(v for v in a)))[1]", "a[1][0] = 5"),
    "map": ("a = [[1]]", "sum(map(len, a))", "a[0].append(1)"),
    "map of a generator": ("a = [[1]]", "[n for n in map(len, (v for v in a))][0]", "a[0] += [1]"),
    "yield from": (
        "a = [[1]]\ndef g(): yield from map(len, (v for v in a))",
        "[n for n in g()][0]",
        "a[0] += [1]",
    ),
    "chain": ("a = [[1]]", "sum(itertools.chain.from_iterable(iter(a)))", "a[0][0] = 2"),
    "sort key": ("a = {0: [1], 1: [2]}", "sorted((0, 1), key=lambda k: a[k])[0]", "a[0][0] = 3"),
    "method as key": ("a = {0: 1, 1: 2}", "max((0, 1), key=a.get)", "a[0] = 3"),
    "heap": ("a = [3, 1]", "heapq.nsmallest(1, a)[0]", "a[0] = 0"),
    "math": ("a = [2, 3]", "math.prod(a)", "a[0] = 4"),
    "numpy function": ("a = [2, 3]", "np.prod(a) + np.sqrt(4)", "a[0] = 4"),
    "tensor of a list": ("a = [[2.0]]", "torch.tensor(a).sum()", "a[0][0] = 4.0"),
    "list as index": ("a = [0]", "torch.arange(3)[a].sum()", "a[0] = 2"),
    "reduce": ("a = [1.0]", "functools.reduce(torch.add, a, torch.ones(()))", "a[0] = 2.0"),
    "dict get": ("a = {}", "a.get('p', 1)", "a['p'] = 2"),
    "dict membership": ("a = {}", "(1, 'p') in a", "a[1, 'p'] = 2"),
    "dict order": ("a = {1: 0, 2: 0}", "next(iter(a))", "a[1] = a.pop(1)"),
    "ordered dict": (
        "a = collections.OrderedDict(p=1, q=2)",
        "[*a.values()][0]",
        "a.move_to_end('p')",
    ),
    "dict view": ("a = {'p': 1}; b = a.values()", "sum(b)", "a['p'] = 2"),
    "dict view length": ("a = {'p': 1}; b = a.items()", "len(b)", "a['q'] = 2"),
    "dict proxy": ("a = {'p': 1}; b = types.MappingProxyType(a)", "b['p']", "a['p'] = 2"),
    "proxy method": ("a = {'p': 1}; b = types.MappingProxyType(a)", "b.get('p')", "a['p'] = 2"),
    "dict as attributes": (
        "class D(dict): __getattr__ = dict.get\na = D(p=1)",
        "a.p",
        "a['p'] = 2",
    ),
    "dict as its own namespace": (
        "class D(dict): pass\na = D(p=1); a.__dict__ = a",
        "a.p",
        "a['p'] = 2",
    ),
    "chain map": ("a = {}; b = collections.ChainMap(a, {'p': 1})", "b['p']", "a['p'] = 2"),
    "counter": ("a = collections.Counter('pp')", "a['q'] + a['p']", "a.update('q')"),
    "key made in the call": (
        "a = {frozenset('p'): 1}",
        "a[frozenset('p')]",
        "a[frozenset('p')] = 2",
    ),
    "set": ("a = {1}", "2 in a", "a.add(2)"),
    "set operator": ("a = {1}", "len(a | {5})", "a.add(2)"),
    "deque": ("a = collections.deque([1, 2])", "a[0]", "a.rotate()"),
    "tuple of a list": ("a = ([1],)", "a[0][0]", "a[0][0] = 2"),
    "item getter": ("a = [1]; g = operator.itemgetter(0)", "g(a)", "a[0] = 2"),
    "operator": ("a = [1]", "operator.getitem(a, 0) + operator.contains(a, 1)", "a[0] = 4"),
    "class attribute": ("class A: v = 1\na = A()", "a.v", "A.v = 2"),
    "class attribute shadowed": ("class A: v = 1\na = A()", "a.v", "a.v = 2"),
    "base class": ("class A: v = 1\nclass B(A): pass", "B().v", "A.v = 2"),
    "class dict": ("class A: v = 1", "vars(A)['v']", "A.v = 2"),
    "class name": ("class A: pass", "len(A.__name__)", "A.__name__ = 'AB'"),
    "metaclass": ("class M(type): v = 1\nclass A(metaclass=M): pass", "A.v", "M.v = 2"),
    "class swapped": ("class A: v = 1\nclass B: v = 2\na = A()", "a.v", "a.__class__ = B"),
    "bases swapped": (
        "class A: pass\nclass B: pass\nclass C(A): pass\nc = C()",
        "isinstance(c, A)",
        "C.__bases__ = (B,)",
    ),
    "virtual subclass": ("class A(abc.ABC): pass", "isinstance(1, A)", "A.register(int)"),
    "namespace swapped": (BOX + "a = Box(1)", "a.v", "a.__dict__ = {'v': 2}"),
    "slots": ("class A: __slots__ = 'v',\na = A(); a.v = 1", "a.v", "a.v = 2"),
    "empty slot": ("class A: __slots__ = 'v',\na = A()", "hasattr(a, 'v')", "a.v = 2"),
    "property": (BOX + " p = property(lambda s: s.v)\na = Box(1)", "a.p", "a.v = 2"),
    "property in C": (
        BOX + " p = property(operator.attrgetter('v'))\na = Box(1)",
        "a.p",
        "a.v = 2",
    ),
    "property added": (BOX + "a = Box(1)", "a.v", "Box.v = property(lambda s: 2)"),
    "cached property": (
        BOX + " p = functools.cached_property(lambda s: s.v)\na = Box(1)",
        "a.p",
        "a.p = 2",
    ),
    "descriptor": (
        BOX + " def __get__(self, *_): return self.v\nd = Box(1)\nclass A: p = d",
        "A().p",
        "d.v = 2",
    ),
    "getattr": (BOX + " def __getattr__(self, name): return self.v\na = Box(1)", "a.q", "a.v = 2"),
    "getattr added": (BOX + "a = Box(1)", "hasattr(a, 'q')", "Box.__getattr__ = lambda *_: 0"),
    "getattribute": (
        BOX + " def __getattribute__(s, n): return super().__getattribute__('v')\na = Box(1)",
        "a.q",
        "a.v = 2",
    ),
    "super": (
        "class A:\n v = 1\nclass B(A):\n v = 0\n def g(self): return super().v",
        "B().g()",
        "A.v = 2",
    ),
    "operator patched": (
        BOX + " def __add__(s, o): return 1",
        "Box(1) + 1",
        "Box.__add__ = lambda *_: 2",
    ),
    "truth patched": (BOX + "a = Box(1)", "1 if a else 2", "Box.__len__ = lambda s: 0"),
    "init patched": (BOX, "Box(1).v", "Box.__init__ = lambda s, v: setattr(s, 'v', 2)"),
    "iter method": (
        BOX + " def __iter__(s): return iter(s.v)\na = Box([1])",
        "sum(a)",
        "a.v[0] = 2",
    ),
    "context manager": (
        BOX + " def __enter__(s): return s.v\n def __exit__(*_): pass\na = Box(1)\n"
        "def g():\n with a as v: return v",
        "g()",
        "a.v = 2",
    ),
    "match": (
        BOX + " __match_args__ = 'v',\na = Box({'p': [1]})\n"
        "def g():\n match a:\n  case Box({'p': [v]}): return v",
        "g()",
        "a.v['p'][0] = 2",
    ),
    "copy": (BOX + "a = Box(1)", "copy.copy(a).v", "a.v = 2"),
    "deep copy": (BOX + "a = Box([1])", "copy.deepcopy(a).v[0]", "a.v[0] = 2"),
    "replace": (
        "A = dataclasses.make_dataclass('A', 'pq'); a = A(1, 2)",
        "dataclasses.replace(a, q=0).p",
        "a.p = 2",
    ),
    "enum": ("E = enum.IntEnum('E', 'p q'); a = E.p", "E(a).value + 5 * (a is E.p)", "a = E.q"),
    "default": ("def g(v=1): return v", "g()", "g.__defaults__ = (2,)"),
    "mutable default": ("def g(v=[1]): return v[0]", "g()", "g.__defaults__[0][0] = 2"),
    "keyword default": ("def g(*, v=1): return v", "g()", "g.__kwdefaults__['v'] = 2"),
    "code swapped": ("def g(): return 1", "g()", "g.__code__ = (lambda: 2).__code__"),
    "function attribute": ("def g(): return g.v\ng.v = 1", "g()", "g.v = 2"),
    "closure": (
        "g = (lambda v: lambda: (lambda: v)())(1)",
        "g()",
        "g.__closure__[0].cell_contents = 2",
    ),
    "locals": (
        "g = (lambda v: lambda: locals()['v'] if locals() else v)(1)",
        "g()",
        "g.__closure__[0].cell_contents = 2",
    ),
    "closure from a cache": (
        "@functools.cache\ndef make(v=1): return lambda: v",
        "make()()",
        "make().__closure__[0].cell_contents = 2",
    ),
    "cache cleared": ("a = 1; g = functools.cache(lambda: a)", "g()", "a = 2; g.cache_clear()"),
    "partial": ("g = functools.partial(lambda v: v, v=1)", "g()", "g.keywords['v'] = 2"),
    "bound method": ("a = {'p': 1}; g = a.get", "g('p')", "a['p'] = 2"),
    "single dispatch": (
        "g = functools.singledispatch(lambda v: 1)",
        "g(0)",
        "g.register(int, lambda v: 2)",
    ),
    "weak reference": (BOX + "a = Box(1); r = weakref.ref(a)", "r().v", "a.v = 2"),
    "weak dict": (BOX + "a = Box(1); d = weakref.WeakKeyDictionary({a: 1})", "d[a]", "d[a] = 2"),
    "thread local": ("a = threading.local(); a.v = 1", "a.v", "a.v = 2"),
    "context": (
        "a = contextvars.ContextVar('a', default=1)",
        "contextvars.copy_context().run(a.get)",
        "a.set(2)",
    ),
    "import": (
        "m = sys.modules['state_settings'] = types.ModuleType('m'); m.v = 1\n"
        "def g():\n from state_settings import v\n return v",
        "g()",
        "m.v = 2",
    ),
    "module getattr": (
        "m = types.ModuleType('m')",
        "hasattr(m, 'v')",
        "m.__getattr__ = lambda n: 0",
    ),
    "logging level": (
        "log = logging.getLogger('state'); log.setLevel(30)",
        "log.debug('x') or log.isEnabledFor(20)",
        "log.setLevel(20)",
    ),
    "caught exception": (
        "a = {}\ndef g():\n try: return a[0]\n except KeyError: return 1",
        "g()",
        "a[0] = 2",
    ),
    "message of an exception": ("a = [1]; e = ValueError(a)", "len(str(e))", "a[0] = 10"),
    "lookup as callback": ("a = {0: 1}", "sum(map(a.__getitem__, [0]))", "a[0] = 2"),
    "long code": (
        "a = NS(v=1)\ndef g():\n if not a: return "
        + ", ".join(f"a.n{n}" for n in range(300))
        + "\n return a.v",
        "g()",
        "a.v = 2",
    ),
    "negative zero": ("a = 0.0", "math.copysign(1, a)", "a = -0.0"),
    "tensor shape": ("t = torch.ones(2)", "t.shape[0]", "t.resize_(3)"),
    "tensor data": ("t = torch.ones(2)", "len(t)", "t.data = torch.ones(3)"),
    "tensor attribute": ("t = torch.ones(2); t.v = 1", "t.v", "t.v = 2"),
    "tensor grad": ("t = torch.ones(2)", "t.grad is None", "t.grad = torch.ones(2)"),
    "tensor leaf": (
        "t = torch.ones(2).requires_grad_() * 2",
        "t.grad_fn is None",
        "t.detach_().requires_grad_()",
    ),
}

UNGUARDABLE = {
    "weak proxy": (BOX + "a = Box(1); p = weakref.proxy(a)", "p.v", "a.v = 2"),
    "dotted getter": ("a = NS(b=NS(v=1))", "operator.attrgetter('b.v')(a)", "a.b.v = 2"),
    "getter as key": ("a = [NS(v=1)]", "sum(map(operator.attrgetter('v'), a))", "a[0].v = 2"),
    "getattr as callback": ("a = [NS(v=1)]", "sum(map(getattr, a, 'v'))", "a[0].v = 2"),
    "method caller": ("a = {0: 1}", "operator.methodcaller('get', 0)(a)", "a[0] = 2"),
    "bytes": ("a = bytearray(b'a')", "a[0]", "a[0] = 2"),
    "memory view": ("a = memoryview(bytearray(b'a'))", "sum(a)", "a[0] = 2"),
    "array in a list": ("a = [np.ones(1)]", "np.sum(a)", "a[0][0] = 2"),
    "eval": ("a = 1", "eval('a')", "a = 2"),
    "frame": ("a = 1", "sys._getframe().f_globals['a']", "a = 2"),
    "class statement": ("a = 1\ndef g():\n class A: v = a\n return A.v", "g()", "a = 2"),
    "iterator behind iter": (
        BOX + " def __iter__(s): return s.v\na = Box(itertools.repeat(1))",
        "next(zip(a))[0]",
        "a.v = itertools.repeat(2)",
    ),
    "tolist from C": ("t = torch.ones(1)", "[*map(torch.Tensor.tolist, [t])][0][0]", "t.add_(1)"),
}


def follow(setup, expression, change):
    """Returns the traced function, after checking it before and after the change."""
    scope = dict(NAMES, __name__="repl")
    exec(f"{setup}\ndef scale(x): return x * ({expression})", scope)
    scale, x = scope["scale"], torch.ones(1)
    traced = Traced(scale)
    before = [traced(x).item() for _ in range(5)]
    assert before == [scale(x).item()] * 5
    replays = traced.stats.replays
    exec(change, scope)
    after = [traced(x).item() for _ in range(4)]
    assert after == [scale(x).item()] * 4
    assert after[0] != before[0]
    return traced, replays


@pytest.mark.parametrize("name", GUARDED)
def test_the_read_is_guarded(name):
    traced, replays = follow(*GUARDED[name])
    assert traced.obstacle is None
    assert 0 < replays < traced.stats.replays
    assert traced.explained


@pytest.mark.parametrize("name", UNGUARDABLE)
def test_the_read_is_an_obstacle(name):
    traced, _ = follow(*UNGUARDABLE[name])
    assert traced.stats.captures == 0
    assert traced.obstacle.where[0] == "<string>"
