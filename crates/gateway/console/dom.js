// Making elements, and bringing those on the page up to date. Strings only ever become text nodes.

const HANDLERS = ['onclick', 'onchange', 'oninput', 'onsubmit']
/** A button sets this while its action runs, so an update leaves it alone. */
export const BUSY = 'aria-disabled'

const isGiven = (value) => value !== false && value != null

/** `key` tells an element from its siblings when they are updated. */
export function element(name, attributes, ...children) {
  const made = document.createElement(name)
  for (const [attribute, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(attribute)) made[attribute] = value
    else if (isGiven(value)) made.setAttribute(attribute === 'key' ? 'data-key' : attribute, value === true ? '' : value)
  }
  for (const child of children.flat(Infinity).filter(isGiven)) made.append(child)
  return made
}

/** Makes `parent` hold `children`. It keeps the nodes that it can, so a selection, the focus and a click survive. */
export function show(parent, ...children) {
  updateChildren(parent, element('div', {}, children))
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key}`

function updateChildren(parent, model) {
  const unused = Map.groupBy(parent.childNodes, identity)
  const children = [...model.childNodes].map((wanted) => {
    const present = unused.get(identity(wanted))?.shift()
    return present ? update(present, wanted) : wanted
  })
  for (const node of [...unused.values()].flat()) node.remove()
  let place = parent.firstChild
  for (const child of children) {
    if (child === place) place = place.nextSibling
    else parent.insertBefore(child, place)
  }
}

function update(node, model) {
  if (node instanceof Text) {
    if (node.data !== model.data) node.data = model.data
    return node
  }
  for (const name of node.getAttributeNames()) {
    if (!model.hasAttribute(name) && name !== BUSY) node.removeAttribute(name)
  }
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value)
  }
  for (const name of HANDLERS) node[name] = model[name]
  updateChildren(node, model)
  return node
}

/** Whether the pointer, the keyboard's focus or a selection is in an element. */
export function isInUse(place) {
  const selection = getSelection()
  return place.matches(':hover, :has(:focus-visible)') || (!selection.isCollapsed && selection.containsNode(place, true))
}
