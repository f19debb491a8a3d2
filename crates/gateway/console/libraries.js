// The libraries from npm. A build without npm lacks them, and the rest of the page works all the same.

import { element } from './dom.js'

export const MISSING = 'This aenv was built without npm, so the console has no terminal, no plots and no colours in logs. Install npm and build aenv again, or install a release package.'

export const areMissing = () => fetch('licenses.txt').then((response) => response.status === 404, () => false)

function addStyles(href) {
  if (document.querySelector(`link[href="${href}"]`)) return null
  const link = element('link', { rel: 'stylesheet', href })
  // The console's own rules come later, so that they win.
  document.head.prepend(link)
  return new Promise((resolve) => {
    link.onload = link.onerror = resolve
  })
}

export async function load(script, styles) {
  try {
    const [library] = await Promise.all([import(`./${script}`), styles && addStyles(styles)])
    return library
  } catch (cause) {
    throw new Error((await areMissing()) ? MISSING : `${script} could not be loaded; reload the page`, { cause })
  }
}
