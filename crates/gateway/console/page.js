// What the views are made of. Strings only ever become text nodes.

export function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties)
  made.append(...children.flat().filter((child) => child !== false && child != null))
  return made
}

export const styled = (className, text) => element('span', { className }, text)
export const code = (text) => element('code', {}, text)
export const link = (place, ...children) => element('a', { href: `#${place.map(encodeURIComponent).join('/')}` }, children)

export function table(headings, rows, empty) {
  if (rows.length === 0) return element('p', { className: 'quiet' }, empty)
  const row = (kind, cells) => element('tr', {}, cells.map((cell) => element(kind, {}, cell)))
  return element('table', {}, element('thead', {}, row('th', headings)), element('tbody', {}, rows.map((cells) => row('td', cells))))
}

export function showProblem(error) {
  Object.assign(document.querySelector('#problem'), { hidden: !error, textContent: error?.message ?? '' })
}

export function button(label, action) {
  const onclick = async ({ target }) => {
    target.disabled = true
    showProblem(null)
    await Promise.resolve().then(action).catch(showProblem)
    target.disabled = false
  }
  return element('button', { onclick }, label)
}

/** Runs `refresh` now and then, until the view is left. Returns a function that runs it at once. */
export function repeat(signal, milliseconds, refresh) {
  let hasFailed = false
  const once = async () => {
    try {
      await refresh()
      if (hasFailed) showProblem(null)
      hasFailed = false
    } catch (error) {
      hasFailed = true
      if (!signal.aborted) showProblem(error)
    }
  }
  const loop = async () => {
    while (!signal.aborted) {
      await once()
      await new Promise((resolve) => setTimeout(resolve, milliseconds))
    }
  }
  loop()
  return once
}

/** Replaces what `target` holds, unless that would change nothing, or end a selection or a click. */
export function show(target, ...children) {
  const next = element('div', {}, children)
  const isSelected = !getSelection().isCollapsed && target.contains(getSelection().anchorNode)
  if (next.innerHTML !== target.innerHTML && !isSelected && !target.matches(':active')) target.replaceChildren(...next.childNodes)
}

export const time = (text) => new Date(text).toLocaleString()

export function size(bytes) {
  return bytes >= 2 ** 30 ? `${(bytes / 2 ** 30).toFixed(1)} GiB` : `${Math.round(bytes / 2 ** 20)} MiB`
}

/** Buttons that walk a list's pages. `token()` is the current page's, and `update` takes the next one's. */
export function pager(refresh) {
  const [tokens, view] = [[], element('p')]
  const turn = (change) => () => {
    change()
    return refresh()
  }
  let next = null
  const update = (token) => {
    next = token
    show(view, tokens.length > 0 && button('Previous', turn(() => tokens.pop())), next && button('Next', turn(() => tokens.push(next))))
  }
  return { view, update, token: () => tokens.at(-1), reset: () => tokens.splice(0) }
}
